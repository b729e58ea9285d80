"""Training quantized parameters with an Optax optimizer."""

from collections.abc import Callable
from typing import Any

import jax

import hijax
from hijax.typing import Value
from hijax_qarray._codec.encoding import CALIBRATIONS

# The name under which pickles hold a state.
OptimizerState = hijax.Optimizer.State


class QuantizedOptimizer(hijax.Optimizer):
    """`hijax.Optimizer`, with the choice of how a quantized group gets a new scale.

    Rounding after each step would lose every update smaller than half a quantization step. So by
    default this keeps a float32 master copy of each quantized weight. Given a key, it keeps none,
    and rounds at random instead.

    Args:
        inner: An Optax optimizer, or anything else with its `init` and `update`.
        key: A PRNG key, to round at random.
        calibration: How a group that has left its grid gets a new scale, as for `quantize`.
        frozen: As for `hijax.Optimizer`.
    """

    def __init__(
        self,
        inner: Any,
        *,
        key: jax.Array | None = None,
        calibration: str = "absmax",
        frozen: str | Callable[[str, Value], bool] | None = None,
    ) -> None:
        if calibration not in CALIBRATIONS:
            raise ValueError(
                f"Unknown calibration {calibration!r}. The choices are {CALIBRATIONS}."
            )
        rounding = {} if calibration == "absmax" else {"calibration": calibration}
        super().__init__(inner, key=key, frozen=frozen, rounding=rounding)
        self.calibration = calibration
