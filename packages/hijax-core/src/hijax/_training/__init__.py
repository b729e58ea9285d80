"""Taking a step along a gradient, in a way that keeps each value's type."""
