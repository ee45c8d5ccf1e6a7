"""One budget for trainer and engine: what each needs, and the cheapest way to fit both."""
