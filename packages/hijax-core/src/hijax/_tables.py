"""Text for a terminal."""

from collections.abc import Sequence

_WIDEST_PADDING = 80


def printable(text: str) -> str:
    """Escape control characters, with which a name in a file could rewrite the screen."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_table(
    rows: Sequence[Sequence[object]], *, right: Sequence[int] = (), markdown: bool = False
) -> list[str]:
    """The lines of a table, as hijax's commands print one. Control characters are escaped.

    Args:
        rows: The heading, and then the other rows.
        right: The numbers of the columns to align to the right, in a terminal.
        markdown: Write a Markdown table, and not aligned columns.
    """
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    if markdown:
        return [f"| {' | '.join(row)} |" for row in (cells[0], ["---"] * len(cells[0]), *cells[1:])]
    widths = [min(max(map(len, column)), _WIDEST_PADDING) for column in zip(*cells)]
    align = lambda i, cell: cell.rjust(widths[i]) if i in right else cell.ljust(widths[i])
    return ["  ".join(align(i, cell) for i, cell in enumerate(row)).rstrip() for row in cells]
