"""Majority votes among neighbours."""

from __future__ import annotations

import numpy as np


def count_votes(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The most frequent code in each row, and its fraction of the row. Ties go to the nearest; -1 casts no vote."""
    support = np.zeros(codes.shape, np.int32)
    for column in codes.T:
        support += (codes == column[:, None]) & (codes >= 0)
    rows, winner = np.arange(len(codes)), support.argmax(axis=1)
    return codes[rows, winner], support[rows, winner] / codes.shape[1]
