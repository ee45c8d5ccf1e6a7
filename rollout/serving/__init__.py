"""An OpenAI-compatible endpoint on loopback, which records what each episode draws."""
