"""Writing the explorer's code, and running it.

An action runs the very lines that it shows, so the two cannot drift apart. Whatever comes from the data or from a
text box enters those lines through :func:`format_literal` alone.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

IMPORTS = (
    "import matplotlib.pyplot as plt",
    "import numpy as np",
    "import pandas as pd",
    "import scanpy as sc",
    "import scanpy_sam as sam",
)
_MAX_LISTED_INDICES = 2000


class Code(str):
    """An argument that is code already."""


def format_literal(value: Any) -> str:
    """Python source for text, a number, ``None``, or a list or tuple of them."""
    if isinstance(value, Code):
        return str(value)
    if isinstance(value, list | tuple):
        items = ", ".join(map(format_literal, value))
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) not in {str, int, float, bool, type(None)}:
        raise ValueError(f"A setting must be text, a number or a list of them; got {type(value).__name__}.")
    return repr(value) if not isinstance(value, float) or np.isfinite(value) else f"float('{value}')"


def format_call(function: str, data: str, *arguments: Any, **options: Any) -> str:
    """A call on the variable ``data``. Options that are ``None`` are left out."""
    if bad := [name for name in options if not name.isidentifier()]:
        raise ValueError(f"{bad[0]!r} is not an option of {function}.")
    named = [f"{name}={format_literal(value)}" for name, value in options.items() if value is not None]
    return f"{function}({', '.join([data, *map(format_literal, arguments), *named])})"


def format_selection(data: str, mask: np.ndarray) -> str:
    """The line that rebuilds ``mask`` as ``cells``: from positions, or from one bit for each cell if there are many."""
    if mask.sum() <= _MAX_LISTED_INDICES:
        return f"cells = np.isin(np.arange({data}.n_obs), {np.flatnonzero(mask).tolist()})"
    bits = np.packbits(mask).tobytes().hex()
    return f"cells = np.unpackbits(np.frombuffer(bytes.fromhex('{bits}'), np.uint8), count={data}.n_obs) == 1"


def run_lines(lines: Iterable[str], variables: dict[str, Any]) -> dict[str, Any]:
    """Run ``lines``, and return the variables as they are afterwards."""
    variables = dict(variables)
    exec("\n".join([*IMPORTS, *lines]), variables)
    return variables
