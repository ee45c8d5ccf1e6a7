"""One ordinary GRPO script, timed with each trainer. A *run* is one job with one arm, in a process of its own."""
