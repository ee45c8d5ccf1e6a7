"""The draft head: a small network that learns, from the decoder's own steps, to guess the policy's next tokens."""
