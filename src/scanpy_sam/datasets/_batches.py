"""Counts with known biology, batches and technical effects."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import expit

from .. import _anndata
from .._anndata import public_function
from . import _counts


@public_function
def batches(
    n_cells: int = 600,
    n_genes: int = 1000,
    *,
    n_groups: int = 3,
    n_batches: int = 6,
    nested: bool = False,
    unwanted: float = 1.0,
    rng: int | np.random.Generator | None = 0,
) -> AnnData:
    """Simulate groups of cells whose differences are hidden by batches and by cell quality.

    Counts are negative binomial. Three technical factors, which differ between batches, act on every gene and on
    the QC metrics. Each batch also has an effect of its own on every gene. A fifth of the genes differ between groups.

    Parameters
    ----------
    n_cells
        Number of cells, at least ``n_groups * n_batches``.
    n_genes
        Number of genes, at least 20.
    n_groups
        Number of biological groups.
    n_batches
        Number of batches.
    nested
        Whether each batch holds a single group. Otherwise every batch holds all groups.
    unwanted
        Strength of the technical and batch effects; 0 leaves only differences in depth.

    Returns
    -------
    Raw counts as a float32 CSR matrix, with

    ``obs['bio']``, ``obs['batch']``
        Group and batch of each cell.
    ``obs['NREADS', 'RALIGN', 'TOTAL_DUP', 'PCT_INTRONIC_BASES', 'PCT_MRNA_BASES', 'MEDIAN_CV_COVERAGE', …]``
        QC metrics. ``uns['qc_keys']`` lists all eight.
    ``obs['true_size_factor']``, ``obsm['true_unwanted']``
        Relative depth, and the three technical factors.
    ``var['true_de']``, ``varm['true_effects']``
        Whether the gene differs between groups, and its natural-log effect in each.
    ``var['negative_control']``, ``var['positive_control']``
        Well-expressed genes that do not differ, and the genes that differ most.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.batches(120, 100, nested=True)
    >>> adata.obs.groupby("batch", observed=True)["bio"].nunique().tolist()
    [1, 1, 1, 1, 1, 1]
    """
    for name, value, minimum in (("n_genes", n_genes, 20), ("n_groups", n_groups, 1), ("n_batches", n_batches, 1)):
        _anndata.check_min_integer(name, value, minimum)
    if nested and n_batches < n_groups:
        raise ValueError(f"Nesting needs a batch for each group: raise n_batches={n_batches} to {n_groups}.")
    _anndata.check_min_integer("n_cells", n_cells, n_batches if nested else n_groups * n_batches)
    _anndata.check_range("unwanted", unwanted, 0, 5)
    _counts.check_simulation_memory(n_cells, n_genes, 0.9)
    rng = _anndata.create_generator(rng)

    batch = np.arange(n_cells) * n_batches // n_cells
    bio = batch * n_groups // n_batches if nested else np.arange(n_cells) % n_groups
    technical = rng.normal(0, 0.9, (n_cells, 3)) + rng.normal(0, 0.35, (n_batches, 3))[batch]
    size = np.exp(0.3 * technical[:, 0] + rng.normal(0, 0.2, n_cells))

    role = rng.permutation(n_genes) * 5 // n_genes
    differs, control = role == 0, role == 1
    effects = rng.normal(0, 0.55, (n_groups, n_genes)) * differs
    effects -= effects.mean(axis=0)
    base = rng.normal(2, 1.1, n_genes) + control
    response = unwanted * rng.normal(0, [[0.45], [0.35], [0.25]], (3, n_genes))
    offsets = unwanted * rng.normal(0, 0.15, (n_batches, n_genes))

    def compute_means(rows: slice) -> np.ndarray:
        logs = base + effects[bio[rows]] + offsets[batch[rows]] + technical[rows] @ response
        return np.exp(np.minimum(logs, 12)) * size[rows, None]

    counts = _counts.sample_negative_binomial(compute_means, n_cells, n_genes, rng)
    qc = _simulate_qc_metrics(technical, size, rng)
    obs = {
        "bio": pd.Categorical.from_codes(bio, [f"group{i + 1}" for i in range(n_groups)]),
        "batch": pd.Categorical.from_codes(batch, [f"batch{i + 1}" for i in range(n_batches)]),
        **qc,
        "true_size_factor": size,
    }
    strength = effects.std(axis=0)
    var = {
        "true_de": strength > 0,
        "negative_control": control,
        "positive_control": strength > np.median(strength[differs]),
    }
    obsm, varm = {"true_unwanted": technical}, {"true_effects": effects.T.copy()}
    return _counts.build_adata(counts, obs, var, obsm=obsm, varm=varm, uns={"qc_keys": list(qc)})


def _simulate_qc_metrics(technical: np.ndarray, size: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Noisy views of the technical factors: amplification, RNA quality and coverage."""
    amplification, quality, coverage = technical.T
    noise = rng.normal(0, 0.25, (7, len(size)))
    reads = np.round(1e6 * size * np.exp(0.2 * noise[0]))
    aligned = expit(2.2 + 0.3 * (quality + noise[1]))
    return {
        "NREADS": reads,
        "NALIGNED": np.round(reads * aligned),
        "RALIGN": 100 * aligned,
        "TOTAL_DUP": 100 * expit(0.25 * (amplification + noise[2])),
        "PCT_INTRONIC_BASES": expit(-1.5 - 0.4 * (quality + noise[3])),
        "PCT_MRNA_BASES": expit(0.6 + 0.3 * (quality + noise[4])),
        "MEDIAN_CV_COVERAGE": np.exp(0.15 * (coverage + noise[5])),
        "MEDIAN_3PRIME_BIAS": expit(0.3 * (coverage + noise[6])),
    }
