"""What models need in order to have Stable-Baselines3's habits, and to read its files."""
