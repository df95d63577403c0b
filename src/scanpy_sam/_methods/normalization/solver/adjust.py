"""Per-gene regression that subtracts batch and unwanted factors, and keeps biological variation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from ...._matrix import CACHED_ENTRIES, Block
from ...._numerics.regression import Corrected, Groups, build_indicators, require_residual_df, solve_normal_equations
from ...._numerics.svd import standardize_columns
from ...._parallel import split_range
from .combat import Combat, fit_combat

BatchModel = Literal["no_batch", "batch", "combat"]


@dataclass(frozen=True)
class Adjustment:
    """A fitted model: the terms to keep, those to remove, and ComBat's treatment of each batch's residuals."""

    kept: np.ndarray
    kept_effects: np.ndarray
    unwanted: np.ndarray
    unwanted_effects: np.ndarray
    batch: np.ndarray | None = None
    combat: Combat | None = None

    def select_submatrix(self, cells: np.ndarray, genes: np.ndarray) -> Adjustment:
        """The model of some cells and genes."""
        return Adjustment(
            self.kept[cells],
            self.kept_effects.take(genes, axis=1),
            self.unwanted[cells],
            self.unwanted_effects.take(genes, axis=1),
            None if self.batch is None else self.batch[cells],
            self.combat and Combat(self.combat.scale.take(genes, axis=1), self.combat.shift.take(genes, axis=1)),
        )

    def __call__(self, values: np.ndarray, cells: slice, genes: slice = slice(None)) -> np.ndarray:
        """Adjust the ``values`` of some cells and genes, into a new array."""
        out = np.dot(self.unwanted[cells], self.unwanted_effects[:, genes])  # with one term, @ would not use BLAS
        np.subtract(values, out, out=out)
        if self.combat is not None and self.batch is not None:
            fitted = self.kept[cells] @ self.kept_effects[:, genes]
            out -= fitted
            out *= self.combat.scale[self.batch[cells], genes]
            out += self.combat.shift[self.batch[cells], genes]
            out += fitted
        return out

    def adjust_transposed(self, values: np.ndarray, genes: slice) -> np.ndarray:
        """Adjust ``values``, some genes × all cells, into a new C-ordered array."""
        if self.combat is not None:
            return np.ascontiguousarray(self(values.T, slice(None), genes).T)
        out = np.dot(self.unwanted_effects[:, genes].T, self.unwanted.T)
        return np.subtract(values, out, out=out)


class Regressions:
    """Every model of one matrix on the groups, the batch and any of the ``factors``, from one pass over it."""

    def __init__(self, logs: Corrected, groups: Groups, factors: np.ndarray) -> None:
        self._logs, self._batch = logs, groups.batch
        parts = [
            groups.build_kept_columns(),
            groups.build_batch_columns(),
            # Without the groups in the model, all batches can be compared.
            np.empty((groups.n_cells, 0)) if groups.bio is None else replace(groups, bio=None).build_batch_columns(),
            standardize_columns(factors),
        ]
        self._columns = np.hstack(parts)
        ends = np.cumsum([part.shape[1] for part in parts])
        self._kept, self._batches, marginal, self._factors = np.split(np.arange(ends[-1]), ends[:-1])
        self._marginal_batches = self._batches if groups.bio is None else marginal
        self._gram, self._cross = self._columns.T @ self._columns, logs.multiply_transposed(self._columns)

    def fit(self, factors: slice = slice(None), *, bio: bool = True, batch: BatchModel = "batch") -> Adjustment:
        """Fit one model. Terms that the biological groups already explain are not removed."""
        kept = self._kept if bio else self._kept[:1]
        batches = (self._batches if bio else self._marginal_batches)[: 0 if batch == "no_batch" else None]
        unwanted = np.concatenate([batches, self._factors[factors]])
        terms = np.concatenate([kept, unwanted])
        gram = self._gram[np.ix_(terms, terms)]
        if len(unwanted):
            require_residual_df(gram, len(self._columns))
        effects = solve_normal_equations(gram, self._cross[terms])
        model = Adjustment(
            self._columns[:, kept], effects[: len(kept)], self._columns[:, unwanted], effects[len(kept) :]
        )
        return self._add_combat(model, len(batches)) if batch == "combat" and len(batches) else model

    def _add_combat(self, model: Adjustment, n_contrasts: int) -> Adjustment:
        batch = self._batch
        assert batch is not None and not len(self._logs.right)
        means, kept_effects = model.unwanted.mean(axis=0), model.kept_effects.copy()
        kept_effects[0] += means @ model.unwanted_effects
        model = replace(model, kept_effects=kept_effects, unwanted=model.unwanted - means, batch=batch)
        _, first, sizes = np.unique(batch, return_index=True, return_counts=True)
        effects = model.unwanted[first, :n_contrasts] @ model.unwanted_effects[:n_contrasts]
        squares = self._logs.logs.sum(partial(_sum_squared_residuals, model, batch, len(sizes)))
        return replace(model, combat=fit_combat(effects, squares, sizes))


def _sum_squared_residuals(model: Adjustment, batch: np.ndarray, n_batches: int, block: Block) -> np.ndarray:
    squares = np.zeros((n_batches, block.n_genes))
    for part in split_range(block.n_cells, max(16, CACHED_ENTRIES // block.n_genes)):
        sub_block = Block.from_array(block.as_matrix(), block.data.dtype, part, block.start)
        values, rows = sub_block.toarray(), sub_block.rows
        residuals = model(values, rows) - model.kept[rows] @ model.kept_effects
        squares[np.unique(batch[rows])] += build_indicators(batch[rows]).T @ residuals**2
    return squares
