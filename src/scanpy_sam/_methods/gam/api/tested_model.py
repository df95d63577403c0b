"""The data and the model that the tests of a stored fit use."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ...._anndata import Expression, logger
from ...._anndata.units import has_equal_totals, infer_units
from ...._matrix import Matrix, Scan, Transform, multiply_right
from ...._numerics.arithmetic import divide_or_zero
from ...._numerics.linear_model.counts import infer_count_units
from .. import storage
from ..solver.align import Profiles
from ..solver.blocks import GeneSummary
from ..solver.curves import Cells
from ..solver.design import build_design
from ..solver.effects import Trends
from ..solver.fit import Smoothing, fit_genes
from ..solver.inference import Fitted
from ..solver.size_factors import MIN_GENES, estimate_stable_size_factors
from . import lineage_inputs


@dataclass(frozen=True)
class TestedModel:
    """``trends`` has one row for each tested gene. ``base`` is that of their logarithms."""

    matrix: Matrix
    gene_summary: GeneSummary
    cells: Cells
    fitted: Fitted
    trends: Trends
    base: float

    def compute_profiles(self, curve_lineages: np.ndarray) -> Profiles:
        """The binned log expression of all genes, by which lineages are aligned."""
        cells, logarithms = self.cells, self.matrix
        if self.fitted.family == "nb":
            scale = np.divide(
                cells.size[cells.curve >= 0].mean(), cells.size, out=np.zeros(len(cells.size)), where=cells.size > 0
            )
            transform = logarithms.transform
            scale = scale if transform.row_scale is None else scale * transform.row_scale
            logarithms = replace(logarithms, dtype=np.float64, transform=replace(transform, row_scale=scale, log=True))
        return Profiles.from_matrix(logarithms, np.append(curve_lineages, -1)[cells.curve], cells.time)


def read_tested_model(fit: storage.Fit, genes: np.ndarray) -> TestedModel:
    """The stored fit, or for a Gaussian fit, a negative binomial fit to the counts behind it if there are any.

    The mean of a logarithm depends on the sequencing depth, so a depth gradient would make every gene significant.
    """
    expression, cells, params = lineage_inputs.read_fitted_expression(fit), fit.cells, fit.record["params"]
    used, min_cells, knots = cells.curve >= 0, int(params["min_cells"]), fit.curves.knots
    matrix = lineage_inputs.build_response(expression.matrix.stored, fit.family, fit.source.units, cells.size)
    gene_summary = GeneSummary.from_matrix(matrix, used)
    if n_changed := np.sum(~np.isclose(gene_summary.mean, fit.get_array("var", "mean"), rtol=1e-6, atol=1e-7)[genes]):
        raise storage.create_stale_error(f"the values of {n_changed:,} genes have changed")
    recovered = None if fit.family == "nb" else _recover_counts(fit, expression)
    if recovered is None:
        fitted = Fitted(fit.family, fit.get_array("var", "smoothing"), fit.get_array("var", "dispersion"), min_cells)
        trends = Trends(fit.family, knots, fit.get_values(genes), fit.get_covariance(genes))
        return TestedModel(matrix, gene_summary, cells, fitted, trends, fit.source.base or math.e)

    logger.warning("The tests use the counts behind %s, so that sequencing depth does not bias them.", expression.name)
    matrix, cells = recovered
    gene_summary, design = (
        GeneSummary.from_matrix(matrix, cells.curve >= 0),
        build_design(cells, len(fit.curves), knots),
    )
    smoothing: Smoothing = "none" if params["smoothing"] == "none" else "reml"
    fits = fit_genes(matrix, genes, gene_summary, design, "nb", smoothing, min_cells)
    fitted = Fitted.from_fits(fits, genes, matrix.shape[1], "nb", min_cells)
    return TestedModel(matrix, gene_summary, cells, fitted, Trends("nb", knots, fits.values, fits.covariance), math.e)


def _recover_counts(fit: storage.Fit, expression: Expression) -> tuple[Matrix, Cells] | None:
    """Counts and their size factors. ``None`` if the values are not rescaled counts."""
    matrix, cells, source = Matrix.from_array(expression.matrix.stored, np.float32), fit.cells, fit.source
    if source.units == "counts":
        return matrix, cells
    if source.units == "log" and not _is_normalized(expression.scan, source.base or math.e):
        return None
    linear = Transform(unlog=source.base if source.units == "log" else None)
    scale = divide_or_zero(1.0, infer_count_units(matrix, linear)[0])
    matrix = matrix.with_transform(replace(linear, row_scale=scale))
    size, method = scale * cells.size, fit.record["params"]["size_factors"]
    curve = np.where(size > 0, cells.curve, -1)
    if source.units == "log" and method == "stable" and matrix.shape[1] >= MIN_GENES:
        totals = multiply_right(matrix, np.ones((matrix.shape[1], 1)))[:, 0].astype(np.float64)
        size = estimate_stable_size_factors(matrix, totals, curve, cells.time)
    if len(np.unique(curve[curve >= 0])) < len(fit.curves):
        return None
    return matrix, replace(cells, curve=curve, size=size / size[curve >= 0].mean())


def _is_normalized(scan: Scan, base: float) -> bool:
    """Whether logarithms are of counts that were only rescaled, and not corrected or imputed."""
    cells = [cell for cell in scan.sample if len(cell)]
    if scan.n_negative or not cells:
        return False
    inference = infer_units(cells, scan, marked_as_log=True, named_as_counts=False)
    return inference.base not in (None, 1) or has_equal_totals(cells, base)
