"""Works out which tokens may come next under a JSON schema, a regex, a list of choices or a grammar."""
