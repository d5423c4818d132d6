"""Tables that read well in a terminal and paste into the docs."""

from collections.abc import Sequence


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column is on the left and the others on the right. Rows may end early."""
    table = [[*row, *[""] * (len(header) - len(row))] for row in (header, *rows)]
    widths = [max(2, *map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in table]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
