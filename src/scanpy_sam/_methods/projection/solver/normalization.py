"""Normalisation of a query to the depth and logarithm base of a reference."""

from __future__ import annotations

import math

import numpy as np

from ...._matrix import Matrix, Transform, multiply_right
from ...._numerics.arithmetic import divide_or_zero

#: Logarithms whose linear totals are within this factor of the reference's are taken to be normalised to its total.
_MAX_DEPTH_RATIO = 1.5


def normalize_to_reference(
    matrix: Matrix, query_base: float | None, reference_base: float, shared_genes: np.ndarray, total: float | None
) -> Matrix:
    """Return ``matrix`` as logarithms in ``reference_base``, with the linear ``total`` over ``shared_genes``.

    ``query_base`` is ``None`` for counts and linear values. With ``total=None`` only the base is converted.
    """
    factor = 1 / math.log(reference_base)
    if total is None:
        return matrix.with_transform(Transform(factor=factor * math.log(query_base or math.e)))
    indicator = np.isin(np.arange(matrix.shape[1]), shared_genes).astype(np.float32)
    totals = multiply_right(matrix.with_transform(Transform(unlog=query_base)), indicator[:, None])[:, 0].astype(float)
    scale = divide_or_zero(total, totals)
    if query_base and totals.any():
        # These cells are normalised already, perhaps over other genes, so they all get one factor.
        median, is_constant = np.median(scale[totals > 0]), np.ptp(scale[totals > 0]) < 1e-3 * scale.max()
        needs_scaling = is_constant or not 1 / _MAX_DEPTH_RATIO < median < _MAX_DEPTH_RATIO
        scale = np.full(len(scale), median if needs_scaling else 1.0)
    return matrix.with_transform(Transform(scale, log=True, factor=factor, unlog=query_base))
