"""Checks of options and sizes, and the logger and warnings."""

from __future__ import annotations

import copy
import logging
import sys
import warnings
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from .memory import get_available_memory

#: ``logger.warning`` shows without any set-up; use it to say what was done on the user's behalf.
logger = logging.getLogger("scanpy_sam")


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn about a result, at the user's own line of code."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("scanpy_sam."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def format_first_values(values: Iterable[Any], limit: int = 10) -> str:
    """The first few values, for a message."""
    items = [repr(value.item() if isinstance(value, np.generic) else value) for value in values]
    return ", ".join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")


def check_option(name: str, value: Any, allowed: Iterable[Any]) -> None:
    """Raise unless ``value`` is one of ``allowed``."""
    allowed = list(allowed)
    if isinstance(value, np.ndarray) or value not in allowed:
        raise ValueError(f"{name} must be one of {format_first_values(allowed, 20)}; got {value!r}.")


def check_min_integer(name: str, value: Any, minimum: int) -> None:
    """Raise unless ``value`` is an integer from ``minimum`` up."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}.")


def check_range(name: str, value: Any, low: float, high: float = np.inf) -> None:
    """Raise unless ``value`` is a number from ``low`` to ``high``, both included."""
    if not isinstance(value, Real) or not low <= float(value) <= high:
        span = f"of at least {low}" if high == np.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be a number {span}; got {value!r}.")


def create_generator(rng: int | np.random.Generator | None) -> np.random.Generator:
    """The generator for an ``rng`` argument."""
    if isinstance(rng, Integral):
        check_min_integer("rng", rng, 0)
    # A SeedSequence counts what is spawned from it, so the user's own would give another result next time.
    return np.random.default_rng(copy.copy(rng) if isinstance(rng, np.random.SeedSequence) else rng)


def require_memory(n_bytes: float, what: str, hint: str) -> None:
    """Raise if ``n_bytes`` exceeds the available memory."""
    available = get_available_memory()
    if n_bytes > available:
        raise ValueError(
            f"{what} needs {n_bytes / 1e9:,.1f} GB of memory, and {available / 1e9:.1f} GB is free. {hint}"
        )
