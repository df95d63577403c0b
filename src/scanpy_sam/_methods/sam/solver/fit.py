"""The iteration of weights and graph, and the final embedding."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from ...._matrix import GeneMoments
from ...._matrix.simd import LANES
from ...._parallel import show_progress
from .embedding import (
    N_FINAL_STEPS,
    Manifold,
    build_manifold,
    center_embedding,
    compute_component_scales,
    refine_on_cells,
    select_pca_cells,
)
from .genes import compute_batch_dispersions, compute_gene_scores, saturate_scores, select_weighted_genes
from .inputs import Data, GeneSummary, Subsample, summarize_data
from .neighborhoods import Neighborhoods
from .parallel_analysis import StructureTest, run_parallel_analysis
from .settings import Settings
from .subspace import Components, WeightedMatrixOperator

#: With ``n_comps=None``, all components are computed up to this many cells or genes, and a fixed number beyond.
_MAX_EXACT_RANK, _N_COMPS_BEYOND = 1000, 150
#: At least this many extra vectors speed up convergence. The first of them marks the noise.
_MIN_OVERSAMPLES = 10


@dataclass(frozen=True)
class GeneWeights:
    """The result of the iteration. ``scores`` order the genes as ``weights`` do, also where those are saturated."""

    weights: np.ndarray
    scores: np.ndarray
    dispersions: np.ndarray
    #: Whether the gene is in the mask and varies.
    usable: np.ndarray
    #: Batches × genes: the variance of neighbourhood means over the total variance.
    batch_dispersions: np.ndarray
    changes: np.ndarray
    converged: bool
    #: Graphs × edges × 2: a sample of the random start, if there was one, and of each iteration's graph.
    edges: np.ndarray

    @cached_property
    def ranks(self) -> np.ndarray:
        """Each gene's rank by descending score, from 0. Genes that are not usable come last."""
        return np.argsort(np.argsort(-np.where(self.usable, self.scores, -1), kind="stable"))


@dataclass(frozen=True)
class SamFit:
    """The result of SAM."""

    genes: GeneWeights
    structure: StructureTest
    #: Of all cells, within batches.
    linear_moments: GeneMoments
    feature_moments: GeneMoments
    n_subsample_cells: int
    #: ``None`` with ``embed=False``.
    manifold: Manifold | None


def fit_sam(
    data: Data, settings: Settings, init: str | sp.csr_matrix, rng: np.random.Generator, *, embed: bool = True
) -> SamFit:
    """Run SAM from ``"dispersion"``, ``"random"`` or a graph in which each cell lists itself."""
    settings = settings.adapt_to_size(len(data.batches))
    summary, subsample = summarize_data(data, settings, rng)
    structure = run_parallel_analysis(subsample, summary, data.base, rng)
    whiten, n_subsample_cells = settings.whiten_noise and not structure.is_significant, len(subsample.rows)
    result, components = _iterate_weights(data, summary, subsample, settings, init, rng, whiten=whiten)
    if not embed:
        return SamFit(result, structure, summary.linear_moments, summary.feature_moments, n_subsample_cells, None)

    genes, scale = select_weighted_genes(result.weights, summary.feature_moments.within, summary, settings)
    is_complete, rows = subsample.outlier_scores is None, None
    n_steps = N_FINAL_STEPS - 1 if is_complete else 0
    components, n_comps = _compute_components(subsample, genes, scale, components, n_steps, settings, rng)
    if not is_complete:
        rows = select_pca_cells(summary, subsample, genes, rng)
        del subsample  # or it stays in memory during the next passes
        components = refine_on_cells(data, summary, genes, scale, components.directions, rows, settings)
    scales = compute_component_scales(components, n_comps, settings, whiten=whiten)
    manifold = build_manifold(data, summary, genes, scale, components, scales, settings, has_all_scores=rows is None)
    return SamFit(result, structure, summary.linear_moments, summary.feature_moments, n_subsample_cells, manifold)


def _iterate_weights(
    data: Data,
    summary: GeneSummary,
    subsample: Subsample,
    settings: Settings,
    init: str | sp.csr_matrix,
    rng: np.random.Generator,
    *,
    whiten: bool,
) -> tuple[GeneWeights, Components]:
    """The weights, and the components that led to the last graph."""
    neighborhoods, moments = Neighborhoods(subsample, settings, rng), subsample.expression_moments
    graphs, spatial = [], None
    if not isinstance(init, str):
        spatial = neighborhoods.compute_moments_on(init, data.expression)
    elif init == "random":
        graphs.append(neighborhoods.draw_random_graph(rng))
        spatial = neighborhoods.compute_moments(graphs[0])
    dispersions, scores = compute_gene_scores(spatial, moments, summary, neighborhoods.k, settings)
    weights, components, changes = saturate_scores(scores, settings.n_saturated), None, []
    # One step in each iteration finds the signal. The paper's flavour also weights the components below it.
    n_steps = 0 if settings.subsample else 2
    for _ in show_progress(range(settings.max_iter), "SAM iterations"):
        genes, scale = select_weighted_genes(weights, subsample.feature_moments.within, summary, settings)
        components, n_comps = _compute_components(subsample, genes, scale, components, n_steps, settings, rng)
        embedding = components.compute_scores(compute_component_scales(components, n_comps, settings, whiten=whiten))
        center_embedding(embedding, settings)
        graphs.append(neighborhoods.find_graph(embedding))
        spatial = neighborhoods.compute_moments(graphs[-1])
        dispersions, scores = compute_gene_scores(spatial, moments, summary, neighborhoods.k, settings)
        previous, weights = weights, saturate_scores(scores, settings.n_saturated)
        norm = np.linalg.norm(weights) if settings.relative_change else np.sqrt(data.mask.sum())
        changes.append(np.linalg.norm(weights - previous) / (norm or 1))
        if changes[-1] < settings.tol:
            break
    assert components is not None
    assert spatial is not None
    edges = np.stack([neighborhoods.sample_edges(graph) for graph in graphs])
    batch_dispersions, converged = compute_batch_dispersions(spatial, moments), bool(changes[-1] < settings.tol)
    return GeneWeights(
        weights, scores, dispersions, summary.usable, batch_dispersions, np.array(changes), converged, edges
    ), components


def _compute_components(
    subsample: Subsample,
    genes: np.ndarray,
    scale: np.ndarray,
    previous: Components | None,
    n_extra_steps: int,
    settings: Settings,
    rng: np.random.Generator,
) -> tuple[Components, int]:
    """The PCA of the subsample's weighted ``genes``, and the number of its components that are kept."""
    moments = subsample.feature_moments.select_genes(genes)
    operator = WeightedMatrixOperator(subsample.features.select_genes(genes), scale, subsample.batches, moments)
    rank = max(min(len(subsample.rows) - 1, len(genes)), 1)
    if settings.n_comps is None and rank <= _MAX_EXACT_RANK:
        return operator.decompose_exactly(rank), rank
    n_comps = min(settings.n_comps or _N_COMPS_BEYOND, rank)
    n_vectors = min(-(-(n_comps + _MIN_OVERSAMPLES) // LANES) * LANES, rank)
    if previous is None or len(previous.eigenvalues) != n_vectors:
        start = operator.refine_components(operator.start_at_random(n_vectors, rng), 2, correct_diagonal=False)
    else:
        start = operator.start_from_scores(previous.basis_scores, previous.rotation)
    return operator.refine_components(start, n_extra_steps, correct_diagonal=settings.correct_diagonal), n_comps
