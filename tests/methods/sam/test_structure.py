"""The test for structure: its error rate on noise, and its power."""

import anndata as ad
import numpy as np
import pytest
from helpers import compute_purity

import scanpy_sam as sam
from scanpy_sam._methods.sam.api.inputs import read_sam_data
from scanpy_sam._methods.sam.solver import FLAVORS
from scanpy_sam._methods.sam.solver.inputs import summarize_data
from scanpy_sam._methods.sam.solver.parallel_analysis import run_parallel_analysis


def compute_pvalue(counts, rng):
    data, _ = read_sam_data(ad.AnnData(counts), FLAVORS["adaptive"], layer=None, units="counts")
    summary, subsample = summarize_data(data, FLAVORS["adaptive"].adapt_to_size(len(counts)), rng)
    return run_parallel_analysis(subsample, summary, data.base, rng).pvalue


@pytest.mark.parametrize(("shape", "library_size_sd"), [((200, 800), 0), ((200, 800), 1), ((600, 40), 0.5)])
def test_unequal_library_sizes_are_no_structure(shape, library_size_sd):
    rng, pvalues = np.random.default_rng(0), []
    for _ in range(15):
        rates = rng.gamma(0.5, 2, shape[1]) * rng.lognormal(0, library_size_sd, (shape[0], 1))
        pvalues.append(compute_pvalue(rng.poisson(rates), rng))
    assert min(pvalues) > 0.001
    assert np.median(pvalues) > 0.15


@pytest.mark.parametrize("seed", range(3))
def test_a_type_of_20_cells_in_2000_is_structure(seed):
    rng = np.random.default_rng(seed)
    rates, is_rare = np.tile(rng.gamma(0.5, 1, 1500), (2000, 1)), np.arange(2000) < 20
    rates[:, :20] = rng.uniform(0.3, 1.5, 20)
    rates[is_rare, :20] *= 6
    adata = ad.AnnData(rng.poisson(rates * rng.lognormal(0, 0.3, (2000, 1))))
    sam.tl.sam(adata)
    assert adata.uns["sam"]["structure_pvalue"] < 0.001
    assert adata.uns["sam"]["above_null"]
    assert compute_purity(adata, is_rare)[is_rare].mean() > 0.7


def test_subtle_types_among_noisier_genes_are_structure_within_batches():
    rng = np.random.default_rng(0)
    types, batches = rng.integers(3, size=900), rng.integers(2, size=900)
    logs = rng.normal(-1, 1.2, 4000) + 0.25 * rng.normal(size=(2, 4000))[batches]
    logs[:, :90] += types[:, None] == np.arange(90) // 30
    dispersions = rng.lognormal(-1, 0.8, 4000)
    counts = rng.poisson(np.exp(logs) * rng.gamma(1 / dispersions, dispersions, logs.shape))
    adata = ad.AnnData(counts, obs={"batch": batches})
    sam.tl.sam(adata, batch_key="batch")
    assert adata.uns["sam"]["above_null"]
    assert compute_purity(adata, types).mean() > 0.9
