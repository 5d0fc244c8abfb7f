"""Stable-Baselines3's helpers, under the paths that its scripts import them from."""
