"""The user's model: its wrappers, sizes and weights, what is known of its family, and the checks against it."""
