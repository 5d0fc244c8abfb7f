"""Logs and the progress bar."""
