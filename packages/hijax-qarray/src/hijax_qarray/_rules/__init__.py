"""What `hijax.lift` does with a `QArray`, apart from products."""
