"""The sample-level design of a comparison between conditions, and the values that are summed over each sample."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .._matrix import Matrix, select_native_dtype
from .._numerics.linear_model.blocks import select_blocks
from .._numerics.linear_model.counts import NormalizedValues
from .._numerics.linear_model.sums import Design
from .annotations import build_design, read_labels
from .expression import Expression, Units, read_expression
from .provenance import Source
from .validation import format_first_values, logger

if TYPE_CHECKING:
    from anndata import AnnData

#: A variance within a condition needs this many samples.
MIN_SAMPLES = 2


@dataclass(frozen=True)
class SampleDesign:
    """A sample is the cells of one subject (a label of ``sample_key``) in one condition.

    ``codes`` has one entry for each cell; the other arrays have one row for each sample.
    """

    codes: np.ndarray  # the index of the cell's sample, or -1 if the cell has no condition
    conditions: np.ndarray  # indices into condition_names, of which 0 is the reference
    subjects: np.ndarray  # indices into subject_names
    covariates: np.ndarray  # the mean over the sample's cells, without an intercept
    condition_names: list[str]
    subject_names: list[str]

    @property
    def n_samples(self) -> int:
        """The number of samples."""
        return len(self.conditions)

    @property
    def blocks(self) -> np.ndarray | None:
        """Consecutive subject codes if the design is paired, else ``None``."""
        return select_blocks(self.conditions, self.subjects, self.covariates)


def read_sample_design(
    adata: AnnData, condition_key: str, sample_key: str, reference: Any, covariates: str | Sequence[str] | None = None
) -> SampleDesign:
    """Read the design, and raise ``ValueError`` if it cannot be tested. ``reference=None`` is the first condition."""
    conditions, subjects = read_labels(adata, condition_key), read_labels(adata, sample_key)
    n_conditions, has_condition = len(conditions.names), conditions.codes >= 0
    if n_conditions < 2:
        raise ValueError(
            f"adata.obs[{condition_key!r}] has one condition, {conditions.names[0]!r}; a comparison needs at least two."
        )
    if n_missing := np.count_nonzero(has_condition & (subjects.codes < 0)):
        raise ValueError(f"adata.obs[{sample_key!r}] has {n_missing:,} missing values. Label or drop those cells.")
    reference_code = 0 if reference is None else conditions.find(reference, "reference")
    order = [reference_code, *(code for code in range(n_conditions) if code != reference_code)]
    pair_codes = np.argsort(order)[conditions.codes] * len(subjects.names) + subjects.codes
    codes = np.full(adata.n_obs, -1)
    pairs, codes[has_condition] = np.unique(pair_codes[has_condition], return_inverse=True)
    cells = Design(codes, build_design(adata, covariates).to_numpy())
    design = SampleDesign(
        codes=codes,
        conditions=pairs // len(subjects.names),
        subjects=pairs % len(subjects.names),
        covariates=cells.sum_covariates(codes) / cells.sizes[:, None],
        condition_names=[conditions.names[code] for code in order],
        subject_names=subjects.names,
    )
    _check_testable(design, condition_key, sample_key, covariates)
    return design


def read_normalized_values(expression: Expression) -> NormalizedValues:
    """``expression``, read with ``need="log"``, with the value of one count in each cell if that can be inferred."""
    return NormalizedValues.from_logs(expression.matrix, expression.base, is_integer=not expression.scan.n_fractional)


def read_pseudobulk_expression(
    adata: AnnData, layer: str | None, units: Units, inherit: Source | None, *, search: bool = True
) -> Expression:
    """The counts, wherever they are; or else logarithms."""
    with suppress(ValueError):
        return read_expression(adata, layer, units, need="counts", inherit=inherit, out_of_core=True, search=search)
    return read_expression(adata, layer, units, need="log", inherit=inherit, out_of_core=True, search=search)


def read_summable_values(expression: Expression) -> Matrix | NormalizedValues:
    """The result of :func:`read_pseudobulk_expression` as ``sum_counts`` takes it."""
    if expression.source.units == "counts":
        return select_native_dtype(expression.matrix)
    values = read_normalized_values(expression)
    action = "approximated" if values.count_units is None else "recovered"
    logger.warning("No counts were found, so each sample's counts are %s from %s.", action, expression.name)
    return values


def _check_testable(design: SampleDesign, condition_key: str, sample_key: str, covariates: Any) -> None:
    model = Design.from_codes(design.conditions, design.covariates)
    if min(model.sizes[0], model.sizes[1:].max()) < MIN_SAMPLES:
        counts = format_first_values(zip(design.condition_names, model.sizes.tolist(), strict=True))
        raise ValueError(
            f"A comparison needs at least {MIN_SAMPLES} samples (replicates) in the reference and in another "
            f"condition. With sample_key={sample_key!r}, the conditions of adata.obs[{condition_key!r}] have: {counts}."
        )
    if model.confounded:
        raise ValueError(
            f"covariates={covariates!r} are confounded with adata.obs[{condition_key!r}], so the effect of the "
            "condition is not estimable. Remove the covariate that determines the condition."
        )
    if model.residual_df < 1:
        raise ValueError(
            f"{design.n_samples} samples leave no residual degrees of freedom after the conditions and "
            f"covariates={covariates!r}. Use fewer covariates, or more samples."
        )
