"""Running on many processes."""
