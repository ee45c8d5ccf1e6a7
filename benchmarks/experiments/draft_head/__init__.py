"""How often the draft head is right, on a real model's recorded samples."""
