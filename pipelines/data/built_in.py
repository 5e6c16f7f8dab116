"""Data that needs no file or download, named `builtin:<name>`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Contents = str | Sequence[Mapping[str, Any]]
"""A document, or rows whose values are strings, numbers or NumPy arrays."""


def _python_docs() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


BUILT_IN: dict[str, Callable[[], Contents]] = {
    "python-docs": _python_docs,
}
