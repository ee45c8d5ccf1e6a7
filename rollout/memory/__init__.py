"""One budget for trainer and sampler: what each needs, and the cheapest way to fit both."""
