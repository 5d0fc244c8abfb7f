"""The loop, collection and files. Nothing here names an algorithm."""
