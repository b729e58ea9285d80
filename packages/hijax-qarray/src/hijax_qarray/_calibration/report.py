"""What calibration cost each matrix."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import hijax


class Cost(NamedTuple):
    """One matrix. An error is the norm of the change in its outputs, as a share of their norm.

    Attributes:
        name: The weight's path, and for one of a stack its index.
        bits: The bits that are stored for each entry, with scales and any transform.
        samples: How many inputs reached it.
        plain_error: The error of plain rounding on those inputs, or NaN if there were none.
        error: The error of the result on them, before any tuning.
        transform: "scaled", "rotated", both or neither.
        format: The format of its codes.
        effect: An estimate of the divergence that it alone causes in the model's outputs, or NaN if
            the model has no gradient.
    """

    name: str
    bits: float
    samples: int
    plain_error: float
    error: float
    transform: str
    format: str
    effect: float


class Costs(list[Cost]):
    """What `calibrate` gives to `report`: a `Cost` for each matrix, the largest effect first.

    It prints as a table.

    Attributes:
        divergence: What the effects measure: "kl" or "squared".
    """

    def __init__(self, costs: Iterable[Cost] = (), divergence: str | None = None) -> None:
        super().__init__(
            sorted(costs, key=lambda cost: 0 if math.isnan(cost.effect) else -cost.effect)
        )
        self.divergence = divergence

    def __str__(self) -> str:
        effect = f"effect ({self.divergence})" if self.divergence else "effect"
        rows = [["weight", "format", "bits", effect, "samples", "plain error", "error", "inputs"]]
        for name, bits, samples, plain, error, transform, format, share in self:
            errors = (f"{x:.2%}" if samples else "-" for x in (plain, error))
            effect = "-" if math.isnan(share) else f"{share:.2e}"
            rows.append([name, format, f"{bits:.2f}", effect, f"{samples:,}", *errors, transform])
        return "\n".join(hijax.format_table(rows, right=range(2, 7)))
