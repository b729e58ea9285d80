"""Pytrees and Flax NNX models whose leaves may be hi values."""
