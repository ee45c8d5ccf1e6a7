"""All that knows TRL's private names, tuple layouts and order of calls. Each helper has a contract test."""
