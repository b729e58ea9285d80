"""A conformance case, as plain data."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """An operation, inputs for it, and an independent account of what it should give.

    The operation is checked under every transformation, and so is the type of each hi value among
    its inputs and results.

    The least precise float dtype among the reference's arguments and results selects the default
    `rtol`: 200 times its `eps`, or 4 times for 16 bits or fewer. A hi value counts as the array
    that it stands for, so a float16 component of a float32 value does not loosen it.

    A GPU or a TPU rounds the operands of a float32 product by default, so there a check whose
    program has such a product allows at least 1% or 5%. Any other keeps the CPU's tolerance. So
    does an overload whose terms cancel, which is compared again at the highest precision.

    With an `oracle` or an `invariant`, the plain result is held to it, each transformation is held
    to the plain result, and derivatives are held to finite differences of the operation in float64.

    Attributes:
        name: Names the case in test ids.
        operation: The function under test.
        inputs: Builds the tuple of arguments from a PRNG key. Different keys should give different
            values of the same types.
        reference: The same function in plain `jax.numpy`, with the `view` of each hi value.
        primitive: The `HiPrim` subclass or `@primitive` function that `operation` applies, if it is
            meant to be exactly one equation. Each primitive that a plugin lists needs such a case.
        surrogate: Where the derivative is a convention, a function like `reference` whose true
            derivative is that convention. For a straight-through rule it is the identity.
        view: Turns one hi value, traced or not, into an array or a pytree of arrays. The default is
            `hijax.materialize`.
        oracle: For a type whose dense array does not give the right answer. `oracle(f, *args)`
            returns the right result, as arrays or hi values, or `NotImplemented`. `f` is the
            `reference`, or a record of `hijax.operations` when the type's rules are checked. The
            arguments are concrete, so it may use NumPy.
        invariant: `invariant(result, f, *args)` returns whether a result is acceptable, for `f` as
            for `oracle`. For a type with `implicit=False`, it too takes the dense array's place.
        shardings: A `jax.P` for each argument over a mesh axis named "i", of size 2, to check the
            operation on sharded arguments.
        rtol: The error allowed, as a share of the largest expected value. The default depends on
            the dtype. Where there is a product, the platform's matmul precision sets a floor.
        atol: An absolute error that is allowed in addition.
        unsupported: Checks that must raise, each with a regular expression that the error matches.
        known_faults: Checks that are expected to fail, each with the reason. Passing is a failure.
    """

    name: str
    operation: Callable[..., Any]
    inputs: Callable[[Any], Sequence[Any]]
    reference: Callable[..., Any]
    _: dataclasses.KW_ONLY
    primitive: Any = None
    surrogate: Callable[..., Any] | None = None
    view: Callable[[Any], Any] | None = None
    oracle: Callable[..., Any] | None = None
    invariant: Callable[..., Any] | None = None
    shardings: Sequence[Any] | None = None
    rtol: float | None = None
    atol: float = 0.0
    unsupported: Mapping[str, str] = dataclasses.field(default_factory=dict)
    known_faults: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        optional = [
            name
            for name in ("surrogate", "view", "oracle", "invariant")
            if getattr(self, name) is not None
        ]
        for field in ("operation", "inputs", "reference", *optional):
            if not callable(getattr(self, field)):
                raise TypeError(f"The `{field}` of the case {self.name!r} must be a function.")
        for check, text in {**self.unsupported, **self.known_faults}.items():
            if not text:
                raise ValueError(f"The case {self.name!r} gives no reason or error for {check!r}.")
