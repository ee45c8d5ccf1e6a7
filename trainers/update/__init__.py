"""The forward and backward passes of training: each prompt once, and no row without a gradient."""
