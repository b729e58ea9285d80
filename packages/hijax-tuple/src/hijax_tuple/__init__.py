"""Tuples that JAX traces as one value."""

from hijax_tuple._specs import TupP, TupSpec
from hijax_tuple._value import HiTup, TupTy, get_tuple_element, make_tup

__all__ = ["HiTup", "TupP", "TupSpec", "TupTy", "get_tuple_element", "make_tup"]
