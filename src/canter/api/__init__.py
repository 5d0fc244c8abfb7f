"""The classes and functions that users call, shaped as Stable-Baselines3's."""
