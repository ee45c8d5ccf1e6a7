"""Schema, regex, choice or grammar -> the tokens that may come next."""
