"""The hooks, and the discovery of the packages that implement them."""
