"""Products with a quantized operand, and lookups of its rows."""
