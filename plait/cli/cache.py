"""`plait cache`: see what the store holds, and make room in it."""

from __future__ import annotations


def in_units(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.{int(unit != 'B')}f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
