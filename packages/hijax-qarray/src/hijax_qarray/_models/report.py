"""What `quantize_model` did with each array."""

from typing import NamedTuple

import hijax


class Choice(NamedTuple):
    """One array of floats with two or more axes, or one that was a hi value already.

    Attributes:
        name: Its path.
        shape: Its shape.
        axes: Its input axes. It is empty if the array is no weight.
        format: Its format, or None if it was left as it was.
        group_size: How many entries share a scale, or None if all along the input axes do.
        bits: The bits that are stored for each entry, with the scales.
        note: Why it was left, or where it will be made dense.
    """

    name: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    format: str | None
    group_size: int | None
    bits: float
    note: str


class Choices(list[Choice]):
    """What `quantize_model` gives to `report`: a `Choice` for each array. It prints as a table."""

    def __str__(self) -> str:
        rows = [["weight", "shape", "inputs", "format", "group", "bits", "note"]]
        for name, shape, axes, format, group, bits, note in self:
            cells = "x".join(map(str, shape)), ",".join(map(str, axes)), format, group
            rows.append([name, *(str(cell or "-") for cell in cells), f"{bits:.2f}", note])
        return "\n".join(hijax.format_table(rows, right=(4, 5)))
