"""The matrix that quality control and normalisation read."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from .expression import Expression, Units, read_expression

if TYPE_CHECKING:
    from anndata import AnnData


def read_counts(adata: AnnData, layer: str | None, units: Units, *, out_of_core: bool = False) -> Expression:
    """The counts, wherever they are; or linear values such as TPM, if they are named or there are no counts."""
    expression = read_expression(adata, layer, units, need="linear", out_of_core=out_of_core)
    if layer is None and units == "auto" and expression.source.units == "linear":
        # Once X is scaled to equal totals, it says nothing of depth.
        with suppress(ValueError):
            expression = read_expression(adata, need="counts", out_of_core=out_of_core)
    return expression


def read_values(adata: AnnData, layer: str | None, units: Units, *, out_of_core: bool = False) -> Expression:
    """Counts, linear values or logarithms, as they are stored."""
    expression = read_expression(adata, layer, units, need="any", out_of_core=out_of_core)
    expression.check_units_known()
    if expression.source.units != "log":
        expression.check_non_negative("Counts cannot be negative; for corrected logarithms pass units='log'.")
    return expression
