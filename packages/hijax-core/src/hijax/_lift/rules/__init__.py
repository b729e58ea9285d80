"""What `lift` does with each family of equations: which records it offers to a type's rules."""
