"""Scoring completions in packed passes, which run each prompt once. It needs no trainer."""
