"""The design matrix, stored as small dense tiles of one curve each.

Its rows are pools of cells that the model cannot distinguish. A sum of negative binomials with one mean is again
negative binomial, so the cost of a fit stops growing with the number of cells.

Each curve's coefficients are its values at the knots, rotated so that the roughness penalty is diagonal: a level, a
slope, and ever rougher shapes. The covariates' coefficients come last.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...._numerics import splines
from ...._parallel import split_range
from .curves import Cells

ENTRIES_PER_BLOCK = 2**22
_TILE_ENTRIES = 2**16
#: A pool spans this fraction of a knot interval, and this much of the logarithm of the size factor.
_POOL_TIME, _POOL_SIZE = 1 / 8, 0.1
#: With fewer cells, only those that are identical are pooled.
_MIN_CELLS_FOR_POOLING = 2000


def choose_block_size(n_pools: int) -> int:
    """How many genes are fitted together."""
    return int(np.clip(ENTRIES_PER_BLOCK // n_pools, 8, 256))


@dataclass(frozen=True)
class Tile:
    """Consecutive pools, with only those columns of the design that are not zero there."""

    pools: slice
    columns: np.ndarray
    #: Pools × (columns, offset, 1).
    values: np.ndarray
    #: Pools × pairs of columns: their products, so that a Gram matrix for every gene is one matrix product.
    products: np.ndarray
    #: Where each pair lies in the flattened upper triangle.
    pairs: np.ndarray


@dataclass(frozen=True)
class Design:
    """One spline for each curve, plus covariates."""

    #: Each cell's pool, or -1; each pool's number of cells, and their mean size factor.
    pool: np.ndarray
    count: np.ndarray
    size: np.ndarray
    tiles: list[Tile]
    n_curves: int
    knots: np.ndarray
    #: Knots × knots; takes a curve's coefficients to its values at the knots.
    rotation: np.ndarray
    #: The diagonal of one curve's penalty, for pseudotime scaled to a range of 1.
    roughness: np.ndarray
    covariate_means: np.ndarray

    @property
    def n_cells(self) -> int:
        """The number of cells in the model."""
        return int(self.count.sum())

    @property
    def n_spline(self) -> int:
        """The number of coefficients that belong to curves."""
        return self.n_curves * len(self.knots)

    @property
    def width(self) -> int:
        """The number of coefficients."""
        return self.n_spline + len(self.covariate_means)

    @property
    def penalty(self) -> np.ndarray:
        """The diagonal of the roughness penalty on all coefficients."""
        return np.append(np.tile(self.roughness, self.n_curves), np.zeros(len(self.covariate_means)))

    @property
    def flat(self) -> np.ndarray:
        """The coefficients that make every curve 1."""
        return np.append(np.tile(self.rotation.sum(axis=0), self.n_curves), np.zeros(len(self.covariate_means)))

    @property
    def ridge(self) -> np.ndarray:
        """The sum of squares of the covariates' effects, and of the values at the knots about their mean."""
        return np.eye(self.width) - np.outer(self.flat, self.flat) / self.n_spline

    def build_rows(self, curve: int, time: np.ndarray) -> np.ndarray:
        """Rows that evaluate a curve at some times, for a cell with average covariates."""
        out = np.zeros((len(time), self.width))
        first = curve * len(self.knots)
        out[:, first : first + len(self.knots)] = splines.evaluate_basis(time, self.knots) @ self.rotation
        out[:, self.n_spline :] = self.covariate_means
        return out


def build_design(cells: Cells, n_curves: int, knots: np.ndarray, strata: np.ndarray | None = None) -> Design:
    """The design for the cells that have a curve. Pools are ordered by curve, then by the cells' ``strata``."""
    used = np.flatnonzero(cells.curve >= 0)
    scaled = Cells(
        cells.curve[used], cells.time[used], cells.size[used], _standardize_covariates(cells.covariates[used])
    )
    pool = np.full(len(cells.curve), -1)
    pool[used], count, pools = _pool_cells(scaled, knots, [] if strata is None else [strata[used]])
    rotation, roughness = _diagonalize_penalty(knots)
    n_spline = n_curves * len(knots)
    width, bounds = n_spline + pools.covariates.shape[1], np.searchsorted(pools.curve, np.arange(n_curves + 1))
    basis = splines.evaluate_basis(pools.time, knots) @ rotation
    tiles = []
    for curve in np.flatnonzero(np.diff(bounds)):
        for part in split_range(bounds[curve + 1] - bounds[curve], _TILE_ENTRIES // choose_block_size(len(count))):
            pool_range = slice(bounds[curve] + part.start, bounds[curve] + part.stop)
            present = np.flatnonzero(pools.covariates[pool_range].any(axis=0))
            columns = np.append(curve * len(knots) + np.arange(len(knots)), n_spline + present)
            x = np.hstack([basis[pool_range], pools.covariates[pool_range, present]])
            tiles.append(_build_tile(pool_range, columns, x, np.log(pools.size[pool_range]), width))
    return Design(pool, count, pools.size, tiles, n_curves, knots, rotation, roughness, scaled.covariates.mean(axis=0))


def _pool_cells(cells: Cells, knots: np.ndarray, strata: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, Cells]:
    """Each cell's pool, the pools' numbers of cells, and their mean cells, ordered by curve."""
    time, size = cells.time, cells.size
    if len(time) >= _MIN_CELLS_FOR_POOLING:
        # The offset keeps the borders off the knots, where cells lie and rounding would decide.
        time = np.floor(np.interp(time, knots, np.arange(len(knots))) / _POOL_TIME + 0.4142)
        size = np.rint(np.log(size) / _POOL_SIZE)
    # Cells of one batch lie together, so that a tile holds few of the batches' columns.
    indicator = np.isin(cells.covariates, (0, 1)).all(axis=0)
    keys = [size, time, *cells.covariates.T[~indicator], *cells.covariates.T[indicator].astype(bool)]
    keys += [*strata, cells.curve]
    order = np.lexsort(keys)
    new = np.append(True, np.any([key[order[1:]] != key[order[:-1]] for key in keys], axis=0))
    pool, first = np.empty(len(order), np.int64), order[new]
    pool[order] = np.cumsum(new) - 1
    count = np.bincount(pool).astype(np.float64)
    time, size = (np.bincount(pool, values) / count for values in (cells.time, cells.size))
    return pool, count, Cells(cells.curve[first], time, size, cells.covariates[first])


def find_confounded_covariates(cells: Cells) -> list[int]:
    """Covariates that add nothing to the curves' levels and slopes and to the covariates before them."""
    used = cells.curve >= 0
    curve, residuals = cells.curve[used], _standardize_covariates(cells.covariates[used])
    total = (residuals**2).sum(axis=0)
    for code in np.unique(curve) if residuals.size else ():
        curve_mask = curve == code
        time = cells.time[used][curve_mask]
        line = np.column_stack([np.ones(len(time)), (time - time.mean()) / (np.ptp(time) or 1)])
        residuals[curve_mask] -= line @ np.linalg.lstsq(line, residuals[curve_mask])[0]
    gram, redundant = residuals.T @ residuals, []
    for j in range(len(gram)):
        if gram[j, j] <= 1e-9 * total[j]:
            redundant.append(j)
        else:
            gram -= np.outer(gram[j], gram[j]) / gram[j, j]
    return redundant


def _standardize_covariates(covariates: np.ndarray) -> np.ndarray:
    """Indicators as they are, and the other columns standardised."""
    out = np.array(covariates, np.float64)
    for column in out.T:
        if not np.isin(column, (0, 1)).all():
            column[:] = (column - column.mean()) / column.std() if np.ptp(column) else 0
    return out


def _diagonalize_penalty(knots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    unit = (knots - knots[0]) / (knots[-1] - knots[0])
    axes = np.linalg.qr(np.column_stack([np.ones(len(unit)), unit]), mode="complete")[0]
    roughness, shapes = np.linalg.eigh(axes[:, 2:].T @ splines.build_penalty(unit) @ axes[:, 2:])
    return np.hstack([axes[:, :2], axes[:, 2:] @ shapes]), np.append([0.0, 0.0], roughness)


def _build_tile(pools: slice, columns: np.ndarray, x: np.ndarray, offset: np.ndarray, width: int) -> Tile:
    present = (x != 0).astype(np.float64)
    left, right = np.nonzero(np.triu(present.T @ present))
    values = np.column_stack([x, offset, np.ones(len(x))])
    return Tile(pools, columns, values, x[:, left] * x[:, right], columns[left] * width + columns[right])
