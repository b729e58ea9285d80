"""`quantize_model`."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax

import hijax
from hijax.typing import Value
from hijax_qarray._array.quantize import quantize
from hijax_qarray._codec import formats
from hijax_qarray._models import planning
from hijax_qarray._models.batch import Batch, split
from hijax_qarray._models.converting import converted, quantized, with_own_key
from hijax_qarray._models.report import Choice, Choices
from hijax_qarray._models.tracing import Found, Select, Traced
from hijax_qarray._models.usage import with_usage

T = TypeVar("T")
# The name of a format, keywords of `quantize`, or None to leave a weight as it is.
Setting = str | Mapping[str, Any] | None


@dataclasses.dataclass
class _Plan:
    """What becomes of one array. With no `options`, it stays."""

    weight: Found
    options: dict[str, Any] | None = None
    note: str = ""
    is_forced: bool = False


@with_usage
def quantize_model(
    f: Callable[[T, Any], object],
    tree: T,
    batch: object,
    format: str | Mapping[str, Setting] = "int8",
    *,
    select: Select | None = None,
    min_size: int = planning.LEAST_SIZE,
    strict: bool = True,
    report: Callable[[Choices], object] | None = None,
    **options: Any,
) -> T:
    """Quantize the weights of a model, which are found by tracing `f(tree, batch)`.

    A weight is an array that feeds a product or a convolution, or that is looked up at indices from
    the batch. It is quantized along the axes that are summed over. Formats under 8 bits get groups
    of about 32 with 16-bit scales, and the others one scale for each output. Nothing is run.

    Args:
        f: Runs the model on one batch.
        tree: Any pytree, such as a dict of parameters or a Flax NNX or Equinox model. It is not
            changed. Ties and shardings are kept, and so are weights that are hi values already.
        batch: An example of the input, or a tuple of several. Only its shapes and dtypes matter.
        format: As for `quantize`. Or a mapping from regular expressions for paths to a format, to
            a dict of keywords of `quantize`, or to None. The first that matches a weight applies,
            and a weight that none matches is left. A dict that has `axis` forces an array in.
        select: Quantize only the weights that this chooses, as for `hijax.map_selected`.
        min_size: Leave arrays with fewer entries.
        strict: Leave a weight that some use would make dense, so that `f` runs under
            `hijax.lift(f, strict=True)`. With False it is quantized all the same.
        report: A function, such as `print`, that is given the `Choices`.
        **options: Passed to `quantize`, for every weight. A `key` is split among them.
    """
    if "axis" in options:
        raise TypeError(
            "quantize_model finds each weight's axis. To set one, pass format={pattern: "
            '{"format": "int4", "axis": 0}, "": "int4"}, or use quantize_tree.'
        )
    model, inputs = Traced(f, tree), split(batch)
    settings = _settings(model, format, options)
    chosen = set(model.leaves) if select is None else model.selected(select)
    plans = {}
    for weight in model.find(inputs):
        key = id(weight.leaf)
        plans[key] = _planned(weight, settings.get(key) if key in chosen else None, min_size)
    _find_dense_uses(model, inputs, plans, strict)
    values = {}
    for number, (key, plan) in enumerate(plans.items()):
        if plan.options is not None:
            values[key] = converted(plan.weight, with_own_key(plan.options, number))
    choices = _choices(model, plans, values)
    if not values and not any(jax.typeof(x).is_high for x in model.leaves.values()):
        raise ValueError(
            "quantize_model found no weight to quantize. `f` must run the model that it is given as "
            f"its first argument. The first arrays are:\n{Choices(choices[:20])}"
        )
    if report is not None:
        report(choices)
    return model.tree_with(values)


def _settings(
    model: Traced[Any], format: str | Mapping[str, Setting], options: Mapping[str, Any]
) -> dict[int, dict[str, Any] | None]:
    """The keywords of `quantize` that the caller gave, for each leaf that has any."""
    if not isinstance(format, Mapping):
        return dict.fromkeys(model.leaves, _checked({"format": format, **options}))
    found: dict[int, dict[str, Any] | None] = {}
    for pattern, setting in format.items():
        if not (keys := model.selected(pattern, required=False)):
            raise ValueError(
                f"The pattern {pattern!r} in `format` matches no array. The paths begin "
                f"{list(model.paths.values())[:20]}."
            )
        own = setting if isinstance(setting, Mapping) else {"format": setting}
        found = (
            dict.fromkeys(keys, None if setting is None else _checked({**options, **own})) | found
        )
    return found


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    formats.lookup(options.get("format"))
    known = list(inspect.signature(quantize).parameters)[1:]
    for name in (name for name in options if name not in known):
        raise TypeError(f"quantize_model has no option {name!r}. It passes on {', '.join(known)}.")
    return options


def _planned(weight: Found, setting: Mapping[str, Any] | None, min_size: int) -> _Plan:
    is_forced = setting is not None and "axis" in setting
    if weight.reason and not is_forced:
        return _Plan(weight, note=weight.reason)
    if setting is None:
        return _Plan(weight, note="it was not selected")
    if weight.leaf.size < min_size and not is_forced:
        return _Plan(weight, note=f"it has fewer than min_size={min_size} entries")
    try:
        options = planning.plan(weight, setting["format"], setting)
    except (TypeError, ValueError) as error:
        error.add_note(f"This is for the weight {weight.path!r}.")
        raise
    note = "" if options else "too few of its entries would share a scale"
    return _Plan(weight, options, note, is_forced)


def _find_dense_uses(
    model: Traced[Any], batch: Batch, plans: Mapping[int, _Plan], strict: bool
) -> None:
    """Leaving one weight can expose another that it is joined to, so this goes on until none is."""
    while True:
        changes = {
            key: functools.partial(quantized, plan.weight, plan.options)
            for key, plan in plans.items()
            if plan.options is not None
        }
        dense = model.made_dense(batch, changes) if changes else {}
        for key, place in dense.items():
            plan = plans[key]
            plan.options = plan.options if plan.is_forced or not strict else None
            plan.note = f"{place} {'will' if plan.options else 'would'} make it dense"
        if all(plans[key].options for key in dense):
            return


def _choices(
    model: Traced[Any], plans: Mapping[int, _Plan], values: Mapping[int, Value]
) -> Choices:
    choices = Choices()
    for key, leaf in model.leaves.items():
        ty, plan = jax.typeof(values.get(key, leaf)), plans.get(key)
        if plan is None and not (ty.is_high and hasattr(ty, "shape")):
            continue
        bits = 8 * hijax.nbytes(ty) / max(math.prod(ty.shape), 1)
        axes = getattr(ty, "input_axes", None) or (plan.weight.inputs if plan else ())
        group = max((n for n in getattr(ty, "blocks", ()) if n and n > 1), default=None)
        format, note = (
            getattr(ty, "format_name", None),
            plan.note if plan else f"it is a {ty} already",
        )
        choices.append(Choice(model.paths[key], ty.shape, tuple(axes), format, group, bits, note))
    return choices
