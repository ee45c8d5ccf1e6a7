"""What draws the tokens: the policy itself, a vLLM engine, or the resident decoder."""
