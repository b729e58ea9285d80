"""The derived transpose rule: a primitive that runs another one's body backwards."""

from collections.abc import Sequence
from typing import Any

from hijax._define.auto_batch import batch_by_mapping
from hijax._jax import tracing, values
from hijax._primitives import accumulators, autodiff
from hijax._primitives.autodiff import any_nonzero, zero_tangents
from hijax._primitives.base import application_of
from hijax._primitives.builtin import Builtin
from hijax._primitives.dispatch import Application
from hijax._types import transposition
from hijax.typing import AxisData, Tree, Value

Values = Sequence[Any]


def transpose_by_body(applied: Application, cotangent: Tree, *args: Tree) -> None:
    flat = applied.in_tree.flatten_up_to(args)
    mask = tuple(isinstance(arg, values.GradAccum) for arg in flat)
    cotangents = list(map(values.instantiate_zeros, applied.out_tree.flatten_up_to(cotangent)))
    known = [arg for arg, linear in zip(flat, mask) if not linear]
    found = Transposed(applied, mask)(cotangents, known)
    for total, value in zip((arg for arg, linear in zip(flat, mask) if linear), found):
        total.accum(value)


class Transposed(Builtin):
    """From cotangents of `inner` and its fixed arguments, to cotangents of its linear ones.

    It stays a primitive so that its derivative with respect to a fixed hi argument can come from
    the rules of `inner`, and not from that argument's components.
    """

    inner: Application
    _mask: tuple[bool, ...]

    def __init__(self, inner: Application, mask: tuple[bool, ...]) -> None:
        cotangents = [aval.to_ct_aval() for aval in inner.out_types]
        known = [aval for aval, linear in zip(inner.in_types, mask) if not linear]
        outputs = [aval.to_ct_aval() for aval, linear in zip(inner.in_types, mask) if linear]
        super().__init__((cotangents, known), outputs, inner=inner, _mask=mask)

    def _merge(self, linear: Values, known: Values) -> list[Any]:
        sources = iter(known), iter(linear)
        return [next(sources[marked]) for marked in self._mask]

    def expand(self, cotangents: Tree, known: Tree) -> Tree:
        sums = list(map(values.ValAccum, self.out_aval))
        cotangent = self.inner.out_tree.unflatten(cotangents)
        try:
            transposition.transpose_expansion(self.inner, cotangent, self._merge(sums, known))
        except transposition.NotLinearError as error:
            raise NotImplementedError(
                f"Cannot derive the transpose of {self.inner.name} from its body: {error}. Make "
                "the body linear in the arguments that `linear` lists, or use `deftranspose`."
            ) from error
        return [values.instantiate_zeros(total.freeze()) for total in sums]

    def jvp(self, primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        (cotangents, known), (cotangent_dots, known_dots) = primals, tangents
        dots = zero_tangents(self.out_aval)
        if any_nonzero(cotangent_dots):
            dots = self(list(map(values.instantiate_zeros, cotangent_dots)), known)
        if any_nonzero(known_dots):
            # Moving the fixed arguments changes the linear map, and so changes its transpose.
            def change(*linear: Value) -> Values:
                moved = self._merge(zero_tangents(self.out_aval), known_dots)
                _, out = autodiff.call_jvp(self.inner, self._merge(linear, known), moved)
                return list(map(values.instantiate_zeros, out))

            dots = list(
                map(values.add_tangents, dots, tracing.transpose(change, self.out_aval, cotangents))
            )
        return self(*primals), dots

    def transpose(self, outputs: Tree, cotangents: Tree, known: Tree) -> None:
        # <transposed(c, k), u> = <c, inner(u, k)>, which is linear in c, and perhaps in k.
        args = self._merge(list(map(values.instantiate_zeros, outputs)), known)
        if not any(isinstance(arg, values.GradAccum) for arg in known):
            results = self.inner.out_tree.flatten_up_to(
                self.inner(*self.inner.in_tree.unflatten(args))
            )
            for total, value in zip(cotangents, results):
                if accumulators.is_live(total):
                    total.accum(value)
        else:
            self.inner.transpose(cotangents, args)

    def batch(self, axis_data: AxisData, args: Tree, dims: Tree) -> tuple[Tree, Tree]:
        return batch_by_mapping(application_of(self), axis_data, args, dims)
