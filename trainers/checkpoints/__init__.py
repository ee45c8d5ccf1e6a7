"""Saving and resuming, so that a resumed run is the unbroken run."""
