"""Encoders, heads, recurrent cores and the optimisers that train them."""
