"""Drafting tokens from the text of a group, to check them beside each draw."""
