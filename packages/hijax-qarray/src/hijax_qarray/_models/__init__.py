"""Quantizing a whole model: which arrays are weights, and how each is grouped."""
