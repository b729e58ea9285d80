"""Number formats, and encoding and decoding them, on plain arrays."""
