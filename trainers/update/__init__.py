"""The update on TRL's batches: which rows share a pass, and TRL's loss on each."""
