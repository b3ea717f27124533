"""Numbers and tables as people read them."""

from collections.abc import Sequence

from rich.cells import cell_len

from pretrain.storage.text import printable

UNKNOWN = "-"


def count(value: float | None) -> str:
    """As in 512, 30.5k or 2B."""
    if value is None:
        return UNKNOWN
    rounded = float(f"{value:.3g}")
    size, prefix = next((unit for unit in _PREFIXES if abs(rounded) >= unit[0]), (1, ""))
    return f"{rounded / size:g}{prefix}"


_PREFIXES = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))


def size(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value / 2**30:,.1f} GiB" if value >= 2**30 else f"{value / 2**20:,.{0 if value >= 2**23 else 1}f} MiB"


def time_unit(seconds: float) -> tuple[int, str]:
    units = ((86400, "days"), (3600, "hours"), (60, "minutes"))
    return next((unit for unit in units if seconds >= 2 * unit[0]), (1, "seconds"))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    length, name = time_unit(seconds)
    return f"{seconds / length:,.{0 if seconds >= 10 * length else 1}f} {name}"


def table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """The first columns are text, and the others numbers. A terminal acts on nothing in it."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(number: int, cell: str) -> str:
        padding = " " * (widths[number] - cell_len(cell))
        return cell + padding if number < text_columns else padding + cell

    return "\n".join("  ".join(padded(*entry) for entry in enumerate(row)).rstrip() for row in cells)
