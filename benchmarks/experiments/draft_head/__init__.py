"""A draft head that learns from a policy's own samples, and the experiment that measures it."""
