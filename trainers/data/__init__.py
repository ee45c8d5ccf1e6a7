"""Reading the training data, so that no row is lost or repeated."""
