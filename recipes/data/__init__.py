"""Loads users' data into checked datasets."""
