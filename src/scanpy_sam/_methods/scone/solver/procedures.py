"""The procedures of the grid, and how each is applied."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, cast

import numpy as np

from ...._matrix import Matrix, build_dense_layer, build_layer, load_dense
from ...._numerics.regression import Corrected, Groups, build_indicators
from ...normalization.solver import (
    Adjustment,
    BatchModel,
    Method,
    Normalized,
    Regressions,
    divide_counts,
    estimate_control_factors,
    normalize_counts,
)

Scaler = str | Callable[[np.ndarray], Any]

_NAME = re.compile(r"(.+?)\s*,\s*(?:no_uv|(ruv|qc)_k=([1-9]\d*))\s*,\s*(no_)?bio\s*,\s*(no_batch|batch|combat)")


@dataclass(frozen=True)
class Procedure:
    """A scaling, then a regression on ``k`` factors of one kind, and optionally on the groups and the batch."""

    scaling: str
    factors: str = "none"
    k: int = 0
    bio: bool = False
    batch: BatchModel = "no_batch"

    @property
    def name(self) -> str:
        """As in R, without the imputation step."""
        factors = f"{self.factors}_k={self.k}" if self.k else "no_uv"
        return f"{self.scaling},{factors},{'bio' if self.bio else 'no_bio'},{self.batch}"

    @property
    def adjusts(self) -> bool:
        """Whether anything is subtracted after scaling."""
        return self.k > 0 or self.batch != "no_batch"

    @classmethod
    def from_name(cls, name: str) -> Procedure:
        """The inverse of :attr:`name`."""
        match = _NAME.fullmatch(name.strip()) if isinstance(name, str) else None
        if match is None:
            raise ValueError(
                f"{name!r} does not name a procedure. Write it as in the table of scores, such as "
                "'tmm,no_uv,no_bio,batch' or 'full_quantile,qc_k=2,bio,no_batch'."
            )
        return cls(match[1], match[2] or "none", int(match[3] or 0), not match[4], cast(BatchModel, match[5]))


def build_grid(
    scalings: Iterable[str], n_ruv: int, n_qc: int, models: Sequence[tuple[bool, BatchModel]]
) -> list[Procedure]:
    """Every combination, simplest first. Models with only the groups are omitted: they remove nothing."""
    factors = [("none", 0), *(("ruv", k + 1) for k in range(n_ruv)), *(("qc", k + 1) for k in range(n_qc))]
    combinations = (
        Procedure(scaling, *factor, *model) for scaling, model, factor in product(scalings, models, factors)
    )
    return [procedure for procedure in combinations if procedure.adjusts or not procedure.bio]


@dataclass(frozen=True)
class Experiment:
    """The counts, and what procedures may adjust for: groups, QC principal components and control genes."""

    counts: Matrix
    groups: Groups
    qc_pcs: np.ndarray
    controls: np.ndarray

    def scale_counts(self, scaler: Scaler) -> Normalized:
        """Apply a built-in method or the user's function."""
        if isinstance(scaler, str):
            return normalize_counts(self.counts, cast(Method, scaler))
        result = scaler(load_dense(self.counts))
        if np.shape(result) == self.counts.shape[:1]:
            divisors = np.asarray(result, np.float64)
            if n_invalid := np.count_nonzero(~(np.isfinite(divisors) & (divisors > 0))):
                raise ValueError(f"The function returned {n_invalid:,} size factors that are not positive and finite.")
            return divide_counts(self.counts, divisors)
        if np.shape(result) != self.counts.shape:
            raise ValueError(
                f"The function must return cells × genes, {self.counts.shape}, or one size factor for each cell; "
                f"it returned shape {np.shape(result)}."
            )
        scaled = Matrix.from_array(result)
        if n_invalid := scaled.sum(lambda block: np.count_nonzero(~(np.isfinite(block.data) & (block.data > -1)))):
            raise ValueError(f"The function returned {n_invalid:,} values that are NaN, infinite or not above -1.")
        return normalize_counts(scaled, "none")


class Models:
    """The regressions that ``procedures`` need on one scaled matrix."""

    def __init__(self, experiment: Experiment, logs: Matrix, procedures: Sequence[Procedure]) -> None:
        max_k = {kind: max((p.k for p in procedures if p.factors == kind), default=0) for kind in ("ruv", "qc")}
        uncorrected = Corrected.from_matrix(logs)
        ruv, qc = (
            estimate_control_factors(uncorrected, experiment.controls, max_k["ruv"]),
            experiment.qc_pcs[:, : max_k["qc"]],
        )
        self._ranges = {"none": (0, 0), "ruv": (0, ruv.shape[1]), "qc": (ruv.shape[1], qc.shape[1])}
        self._factors, self._batch = np.hstack([ruv, qc]), experiment.groups.batch
        self._regressions = Regressions(uncorrected, experiment.groups, self._factors)

    def build_terms(self, cells: np.ndarray, procedure: Procedure) -> np.ndarray:
        """The procedure's factors and batch indicators, in some cells."""
        start, count = self._ranges[procedure.factors]
        factors = self._factors[cells, start : start + min(procedure.k, count)]
        if procedure.batch == "no_batch" or self._batch is None:
            return factors
        return np.hstack([factors, build_indicators(self._batch[cells])])

    def fit(self, procedure: Procedure) -> Adjustment:
        """The procedure's adjustment."""
        start, count = self._ranges[procedure.factors]
        if procedure.k > count:
            source = "control genes" if procedure.factors == "ruv" else "QC metrics"
            raise ValueError(f"The {source} give only {count} factors, and {procedure.k} are needed.")
        return self._regressions.fit(slice(start, start + procedure.k), bio=procedure.bio, batch=procedure.batch)


def apply_procedure(experiment: Experiment, procedure: Procedure, scaler: Scaler, *, sparse: bool) -> Any:
    """The procedure's logarithms for all cells. With ``sparse`` they stay so, if nothing is subtracted."""
    logs = experiment.scale_counts(scaler).logs
    if procedure.adjusts:
        return build_dense_layer(logs, Models(experiment, logs, [procedure]).fit(procedure))
    return build_layer(logs) if sparse else build_dense_layer(logs)
