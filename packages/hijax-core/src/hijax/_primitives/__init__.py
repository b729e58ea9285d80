"""Hi primitives: the base class, and the finding, derivation and checking of their rules."""
