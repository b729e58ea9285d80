"""Every check. Importing a module registers its checks, and this order is the order of the table."""

# isort: off
from hijax_testing._checks.registry import CHECKS, Check
from hijax_testing._checks import evaluation, derivatives, mapping, control, sharding  # noqa: F401
from hijax_testing._checks import laws, steps, values, counterparts, value_sharding  # noqa: F401
from hijax_testing._checks import overloads, rules  # noqa: F401

__all__ = ["CHECKS", "Check"]
