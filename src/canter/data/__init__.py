"""Stores of experience, and statistics over it."""
