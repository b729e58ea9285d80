"""Running code that was written for arrays on hi values."""
