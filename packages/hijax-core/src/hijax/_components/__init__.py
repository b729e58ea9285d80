"""The primitives that take any hi value apart, and put it together."""
