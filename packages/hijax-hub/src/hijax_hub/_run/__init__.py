"""`hijax-hub run`: from a model's name to its answers."""
