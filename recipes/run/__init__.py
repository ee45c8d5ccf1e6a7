"""Checking a run, then training or evaluating it."""
