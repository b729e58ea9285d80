"""`calibrate`: quantizing weights to suit the inputs that a model feeds them."""
