"""Making rollouts through the sampler: episodes, streamed rewards, dynamic sampling and carry-over."""
