"""Populations of similar cells, within which QC metrics are compared.

Damage removes molecules from a cell and keeps the markers of its type, and an empty droplet has the markers of every
type. So a cluster is a population only if no mixture of the other populations explains its expression. Any other
cluster is merged into them, however many cells it has.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.optimize import nnls

from ...._matrix import Matrix, multiply_right
from .profiles import Profile, cluster_cells, compute_dispersion, compute_profiles, load_sample

#: The codes of cells that match no single population: those judged against all cells, and empty droplets.
UNASSIGNED, AMBIENT = 0, 1
MIN_POPULATION_SIZE = 5
#: The expected size of each of the three parts of the sample: uniform, proportional to depth, and outliers.
_SAMPLE_SIZE = 700
#: A population has this many markers. Each has this z-score, and this fold change of its fraction of the counts.
_MIN_MARKERS, _MIN_Z, _MIN_FOLD = 5, 4, 2
#: A fold change of molecules per cell that neither loss of cytoplasm nor a stress response gives.
_MIN_ABSOLUTE_FOLD = 5
#: Markers below this fold change count only if the cluster retains less than this of the other populations' markers.
_SPECIFIC_FOLD, _MAX_RETENTION = 8, 0.7
#: Mitochondrial fractions that suggest damage: above the first; or below the second, relative to the reference.
_MAX_MITO_FRACTION, _MIN_MITO_RATIO = 0.4, 1 / 4
#: A cluster is a mixture if no population has this weight in it.
_MAX_MIXTURE_WEIGHT = 0.75
#: The maximum depth ratio of empty droplets: for a mixture of all populations, and for any other homogeneous cluster.
_AMBIENT_MIXTURE_RATIO, _AMBIENT_RATIO = 1 / 3, 1 / 8
#: Empty droplets sample one pool of RNA, so their variance is near the Poisson variance (Lun et al. 2019).
_MAX_AMBIENT_DISPERSION = 1.5
#: A cell this far along the line from its nearest population to another may belong to either.
_MIN_INTERMEDIATE_POSITION = 0.2


@dataclass(frozen=True)
class Populations:
    """Each cell's code: ``UNASSIGNED``, ``AMBIENT``, or from 2 up a population, with a row of ``marker_genes``."""

    codes: np.ndarray
    marker_genes: np.ndarray


@dataclass(frozen=True)
class _Group:
    """Some cells of the sample, with their count-weighted median depth and median mitochondrial fraction."""

    cells: np.ndarray
    profile: Profile
    depth: float
    mito_fraction: float


@dataclass(frozen=True)
class _AmbientModel:
    """A profile of empty droplets, their maximum depth, and the one population that they resemble, or -1."""

    profile: Profile
    max_depth: float
    parent: int


@dataclass(frozen=True)
class _SampleMetrics:
    depths: np.ndarray
    mito_fractions: np.ndarray
    inclusion_probabilities: np.ndarray

    def build_group(self, cells: np.ndarray, profile: Profile) -> _Group:
        depth = compute_weighted_median(self.depths[cells], (self.depths / self.inclusion_probabilities)[cells])
        return _Group(cells, profile, depth, float(np.median(self.mito_fractions[cells])))

    def merge_groups(self, first: _Group, second: _Group) -> _Group:
        return self.build_group(np.r_[first.cells, second.cells], first.profile + second.profile)


def compute_weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    """Return the smallest of ``values`` at which the cumulative ``weights`` reach half of their sum."""
    order = np.argsort(values, kind="stable")
    cumulative = np.cumsum(weights[order])
    return float(values[order[np.searchsorted(cumulative, cumulative[-1] / 2)]])


def _fit_mixture(group: _Group, references: list[_Group]) -> np.ndarray:
    """Return the weights of ``references`` in the non-negative least-squares fit to the profile of ``group``."""
    fractions, target = np.array([other.profile.fractions for other in references]), group.profile.fractions
    weighted = fractions / (fractions.mean(axis=0) + target + 1e-12)
    gram = weighted @ fractions.T
    factor = np.linalg.cholesky(gram + 1e-9 * np.eye(len(gram)))
    weights = nnls(factor.T, np.linalg.solve(factor, weighted @ target))[0] + 1e-12
    return weights / weights.sum()


def _compute_marker_retention(observed: np.ndarray, fractions: np.ndarray, weights: np.ndarray) -> float:
    """Return how much of the markers of the profiles ``fractions`` is in ``observed``: 1 for their mixture."""
    if len(fractions) < 2:
        return 0.0
    # The median ratio discounts the genes that damage enriches or depletes.
    expected = weights @ fractions
    top_genes = np.argsort(-expected)[: min(500, np.count_nonzero(expected))]
    observed = observed / max(float(np.median(observed[top_genes] / expected[top_genes])), 0.1)
    ordered, owners = np.sort(fractions, axis=0), fractions.argmax(axis=0)
    highest, baseline = ordered[-1], ordered[(len(ordered) - 2) // 2]
    gene_weights = (
        (highest > _MIN_FOLD * ordered[-2]) * (highest > 1 / np.count_nonzero(highest)) / np.sqrt(highest + 1e-12)
    )
    present, full = (
        np.bincount(owners, gene_weights * (values - baseline), len(weights)) for values in (observed, highest)
    )
    retained = np.divide(present, full, out=weights.copy(), where=full > 0)
    return float(np.clip(retained, 0, weights).sum())


def _is_distinct(group: _Group, references: list[_Group], weights: np.ndarray) -> bool:
    """Whether ``group`` has markers that the mixture of ``references`` lacks, and that damage does not explain."""
    fractions = np.array([other.profile.fractions for other in references])
    observed, expected = group.profile.fractions, weights @ fractions
    expected_variances = weights**2 @ np.array([other.profile.variances for other in references])
    # The delta method on the square-root scale, which holds for genes that few cells detect.
    variances = group.profile.variances / (4 * observed + 1e-30) + expected_variances / (4 * expected + 1e-30)
    is_marker = np.sqrt(observed) - np.sqrt(expected) > _MIN_Z * np.sqrt(variances)
    # Stray reads also exceed the genes that cells lack, but not the average gene.
    is_marker &= observed > _MIN_FOLD * np.maximum(expected, 1 / np.count_nonzero(observed + expected))
    if is_marker.sum() < _MIN_MARKERS:
        return False
    depth, mito_fraction = weights @ np.array([(other.depth, other.mito_fraction) for other in references])
    if np.count_nonzero(is_marker & (observed * group.depth > _MIN_ABSOLUTE_FOLD * expected * depth)) >= _MIN_MARKERS:
        return True
    if not _MIN_MITO_RATIO * mito_fraction <= group.mito_fraction <= _MAX_MITO_FRACTION:
        return False
    if np.count_nonzero(is_marker & (observed > _SPECIFIC_FOLD * expected)) >= _MIN_MARKERS:
        return True
    return _compute_marker_retention(observed, fractions, weights) < _MAX_RETENTION


def _merge_clusters(clusters: list[_Group], metrics: _SampleMetrics) -> list[_Group]:
    """Return the populations: forward selection in descending order of quality, then backward elimination."""
    populations: list[_Group] = []

    def try_merge(group: _Group) -> bool:
        weights = _fit_mixture(group, populations)
        if len(group.cells) >= MIN_POPULATION_SIZE and _is_distinct(group, populations, weights):
            return False
        if weights.max() >= _MAX_MIXTURE_WEIGHT:
            populations[weights.argmax()] = metrics.merge_groups(populations[weights.argmax()], group)
        return True

    for cluster in sorted(clusters, key=lambda group: -group.depth * (1 - group.mito_fraction)):
        if not populations or not try_merge(cluster):
            populations.append(cluster)
    for index in reversed(range(len(populations))):
        population = populations.pop(index)
        if not populations or not try_merge(population):
            populations.insert(index, population)
    return populations


def _fit_ambient(
    cluster: _Group, sample: sp.csr_matrix, populations: list[_Group], background: np.ndarray
) -> _AmbientModel | None:
    """Return the model of ``cluster`` if it consists of empty droplets: identical, shallow mixtures."""
    weights, observed = _fit_mixture(cluster, populations), cluster.profile.fractions
    depth = np.exp(weights @ np.log([population.depth for population in populations]))
    is_mixture = weights.max() < _MAX_MIXTURE_WEIGHT
    # A small progenitor also resembles a mixture of its descendants, but lacks the top genes of the others.
    is_expressed = background * cluster.profile.total > 20
    is_complete = np.count_nonzero(is_expressed & (observed < background / 4)) < _MIN_MARKERS
    ratio = _AMBIENT_MIXTURE_RATIO if is_mixture and is_complete else _AMBIENT_RATIO
    if cluster.depth >= ratio * depth or compute_dispersion(sample[cluster.cells]) > _MAX_AMBIENT_DISPERSION:
        return None
    max_depth = min(np.sqrt(ratio) * depth, 2.5 * cluster.depth)
    return _AmbientModel(cluster.profile, max_depth, -1 if is_mixture else int(weights.argmax()))


def _assign_cells(
    likelihoods: np.ndarray,
    log_ratios: np.ndarray,
    populations: list[_Group],
    depths: np.ndarray,
    mito_fractions: np.ndarray,
) -> np.ndarray:
    """Return each cell's most likely population; or, between two, the one in which its metrics are typical."""
    nearest, cells = likelihoods.argmax(axis=1), np.arange(len(depths))
    expected = np.array([population.profile.fractions for population in populations]) @ log_ratios.T
    contrasts = expected - expected.diagonal()[:, None]
    # Each cell's position on the line from its nearest profile (0) to every other (1).
    positions = likelihoods - likelihoods[cells, nearest, None] - contrasts[nearest]
    positions /= np.maximum(-contrasts - contrasts.T, 1e-12)[nearest]
    typical_depths, typical_fractions = np.array([(group.depth, group.mito_fraction) for group in populations]).T
    distances = np.maximum(
        np.abs(np.log(depths[:, None] / typical_depths)),
        np.abs(np.log((mito_fractions[:, None] + 0.02) / (typical_fractions + 0.02))),
    )
    is_atypical = distances[cells, nearest] > np.log(3)
    distances[(positions < _MIN_INTERMEDIATE_POSITION) | (likelihoods <= 0)] = np.inf
    return np.where(is_atypical & (distances.min(axis=1) < np.log(2)), distances.argmin(axis=1), nearest)


def _compute_inclusion_probabilities(depths: np.ndarray, mito_fractions: np.ndarray) -> np.ndarray:
    is_outlier = (depths < np.median(depths) / 3) | (mito_fractions > np.median(mito_fractions) + 0.1)
    weights = 1 / len(depths) + depths / depths.sum() + is_outlier / max(is_outlier.sum(), 1)
    return np.minimum(_SAMPLE_SIZE * weights, 1) if len(depths) > 3 * _SAMPLE_SIZE else np.ones(len(depths))


def find_populations(
    matrix: Matrix,
    gene_mask: np.ndarray,
    depths: np.ndarray,
    mito_fractions: np.ndarray,
    batches: np.ndarray,
    is_eligible: np.ndarray,
) -> Populations:
    """Assign the cells in the mask ``is_eligible`` by their linear values in the genes of ``gene_mask``.

    ``depths`` are the cells' total counts, of which ``mito_fractions`` are mitochondrial. The result does not depend
    on the scale of a row of ``matrix``.
    """
    codes, rng = np.full(len(depths), UNASSIGNED), np.random.default_rng(0)
    depths = depths * (1 - mito_fractions)
    eligible = np.flatnonzero(is_eligible & (depths > 0))
    if len(eligible) < 4 * MIN_POPULATION_SIZE:
        return Populations(codes, np.empty((0, 0), np.int64))
    relative_depths = depths.copy()
    for batch in np.unique(batches[eligible]):
        batch_depths = depths[eligible[batches[eligible] == batch]]
        relative_depths[batches == batch] /= compute_weighted_median(batch_depths, batch_depths)
    probabilities = _compute_inclusion_probabilities(relative_depths[eligible], mito_fractions[eligible])
    is_sampled = rng.random(len(eligible)) < probabilities
    cells = eligible[is_sampled]
    sample = load_sample(matrix, cells, gene_mask, depths[cells])
    if not sample.nnz:
        return Populations(codes, np.empty((0, 0), np.int64))
    metrics = _SampleMetrics(relative_depths[cells], mito_fractions[cells], probabilities[is_sampled])
    labels = cluster_cells(sample, rng)
    clusters = [
        metrics.build_group(np.flatnonzero(labels == label), profile)
        for label, profile in enumerate(compute_profiles(sample, labels))
        if profile.total > 0
    ]
    populations = _merge_clusters(clusters, metrics)
    background = sum((group.profile for group in clusters[1:]), clusters[0].profile).fractions
    ambient = [
        model for cluster in clusters if (model := _fit_ambient(cluster, sample, populations, background)) is not None
    ]
    if len(populations) == 1 and not ambient:
        return Populations(codes, np.empty((0, 0), np.int64))

    profiles = [population.profile for population in populations] + [model.profile for model in ambient]
    log_ratios = np.array([profile.compute_log_ratios(background) for profile in profiles])
    products = multiply_right(matrix, (np.vstack([log_ratios, np.ones(len(gene_mask))]) * gene_mask).T)[eligible]
    # Log-likelihoods per count, relative to the background: a cell with no positive one is like the average cell.
    likelihoods, ambient_likelihoods = np.hsplit(products[:, :-1] / (products[:, -1:] + 1e-30), [len(populations)])
    log_ratios, best = log_ratios[: len(populations)], likelihoods.max(axis=1)
    nearest = _assign_cells(likelihoods, log_ratios, populations, relative_depths[eligible], mito_fractions[eligible])
    codes[eligible] = np.where(best > 0, nearest + 2, UNASSIGNED)
    is_empty = np.zeros(len(eligible), bool)
    for likelihood, model in zip(ambient_likelihoods.T, ambient, strict=True):
        is_similar = (np.maximum(likelihood, 0) >= best) | (nearest == model.parent)
        is_empty |= is_similar & (relative_depths[eligible] < model.max_depth)
    # Otherwise a few large cells or multiplets would be the reference for all the others.
    if depths[eligible[is_empty]].sum() < 0.8 * depths[eligible].sum():
        codes[eligible[is_empty]] = AMBIENT
    scores = log_ratios * [population.profile.fractions for population in populations]
    return Populations(codes, np.argsort(-scores, axis=1, kind="stable")[:, :3])
