"""Hi types: the base class, what can be learnt of any type, and types derived from a declaration."""
