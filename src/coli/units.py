"""Sizes and durations as people write them."""

import re

from coli.errors import ColiError

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SIZE = re.compile(
    r"\s*(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})\s*(?:([kmgt])(i?)b?|(b))?\s*", re.IGNORECASE | re.ASCII
)


def parse_size(text: str) -> int:
    """Bytes in "200MB" (decimal) or "2GiB" (binary). A bare number is gigabytes."""
    match = _SIZE.fullmatch(text)
    if not match:
        raise ColiError(f"{text!r} is not a size. Write it like 200MB or 1.5GB.")
    number, prefix, binary, plain_bytes = match.groups()
    power = _POWERS[(prefix or ("" if plain_bytes else "g")).lower()]
    unit: int = (1024 if binary else 1000) ** power
    return round(float(number) * unit)


def format_size(size: float) -> str:
    for unit, name in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if size >= unit * 0.9995:
            return f"{size / unit:.3g} {name}" if size < unit * 999.5 else f"{size / unit:,.0f} {name}"
    return f"{size:.0f} B"


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
