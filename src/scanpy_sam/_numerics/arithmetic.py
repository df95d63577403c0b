"""Elementwise arithmetic."""

from __future__ import annotations

import numpy as np


def divide_or_zero(numerator: np.ndarray | float, denominator: np.ndarray) -> np.ndarray:
    """The quotient, and zero where the denominator is not positive."""
    shape = np.broadcast_shapes(np.shape(numerator), np.shape(denominator))
    return np.divide(numerator, denominator, out=np.zeros(shape), where=denominator > 0)
