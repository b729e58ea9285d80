"""What calibration cost each matrix."""

from typing import NamedTuple

import hijax


class Cost(NamedTuple):
    """One matrix. An error is the norm of the change in its outputs, as a share of their norm.

    Attributes:
        name: The weight's path, and for one of a stack its index.
        bits: The bits that are stored for each entry, with scales and any transform.
        samples: How many inputs reached it.
        plain_error: The error of plain rounding on those inputs, or NaN if there were none.
        error: The error of the result on them.
        transform: "scaled", "rotated", both or neither.
    """

    name: str
    bits: float
    samples: int
    plain_error: float
    error: float
    transform: str


class Costs(list[Cost]):
    """What `calibrate` gives to `report`: a `Cost` for each matrix. It prints as a table."""

    def __str__(self) -> str:
        rows = [["weight", "bits", "samples", "plain error", "error", "inputs"]]
        for name, bits, samples, plain, error, transform in self:
            errors = (f"{share:.2%}" if samples else "-" for share in (plain, error))
            rows.append([name, f"{bits:.2f}", f"{samples:,}", *errors, transform])
        return "\n".join(hijax.format_table(rows, right=range(1, 5)))
