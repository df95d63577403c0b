import anndata as ad
import numpy as np
import pytest
import scanpy as sc
import scipy.sparse as sp
from helpers import FORMATS, assert_same, convert_storage, simulate_cell_types, write_and_read

import scanpy_sam as sam


def simulate_cell_cycle(n_driven=200, strength=1.0, link=0.0, seed=0, n_cells=450, n_genes=1000):
    """Genes 0 to 89 mark three types. A circle drives ``n_driven`` genes from 100 on, of which 40 are returned."""
    rng = np.random.default_rng(seed)
    types = np.arange(n_cells) % 3
    phase = rng.vonmises(0, link * (types == 0) + 1e-6)
    logs = np.tile(rng.normal(0.3, 0.8, n_genes), (n_cells, 1))
    logs[:, :90] += 1.0 * (types[:, None] == np.arange(90) % 3)
    logs[:, 100 : 100 + n_driven] += strength * np.cos(phase[:, None] - rng.uniform(0, 2 * np.pi, n_driven))
    counts = rng.poisson(np.exp(logs) * rng.lognormal(0, 0.25, (n_cells, 1)))
    adata = ad.AnnData(sp.csr_matrix(counts, dtype=np.float32))
    adata.obs["type"], adata.obs["phase"] = types, phase
    adata.var_names = [f"Gene{i}" for i in range(n_genes)]
    return adata, list(adata.var_names[100:140])


def compute_neighbor_agreement(adata):
    """Return the fraction of neighbours of the same type, and their within-type agreement in phase."""
    cells, others = adata.obsp["distances"].nonzero()
    circle = np.exp(1j * adata.obs["phase"].to_numpy())
    types = adata.obs["type"].to_numpy()
    circle -= np.array([circle[types == t].mean() for t in range(3)])[types]
    return np.mean(types[cells] == types[others]), np.mean(circle[cells] * circle[others].conj()).real


@pytest.mark.parametrize(
    "options", [{}, {"n_driven": 40}, {"n_driven": 400}, {"strength": 0.4}, {"strength": 1.5}, {"link": 2}], ids=str
)
def test_cycle_is_removed_and_types_are_preserved(options):
    adata, gene_set = simulate_cell_cycle(**options)
    sam.tl.sam(adata)
    assert compute_neighbor_agreement(adata)[1] > 0.5
    sam.pp.regress_gene_set(adata, gene_set)
    sam.tl.sam(adata, layer="regressed")
    purity, phase = compute_neighbor_agreement(adata)
    assert purity > 0.95
    assert phase < 0.12
    assert (sam.get.gene_weights(adata, n_genes=50)["names"].isin(adata.var_names[:90])).mean() > 0.9


def test_gene_set_with_invalid_names_and_type_markers(caplog):
    adata, gene_set = simulate_cell_cycle()
    sam.pp.regress_gene_set(
        adata, [f" {g.upper()}" for g in gene_set] + ["", "Nope", "Gene0", "Gene3", "Gene6", "Gene700"]
    )
    sam.tl.sam(adata, layer="regressed")
    purity, phase = compute_neighbor_agreement(adata)
    assert purity > 0.95
    assert phase < 0.12
    assert "'Nope'" in caplog.text


@pytest.mark.parametrize("seed", range(3))
def test_an_arbitrary_list_removes_nothing(seed):
    adata, _ = simulate_cell_cycle(seed=seed)
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    with pytest.warns(UserWarning, match="nothing was removed"):
        sam.pp.regress_gene_set(adata, np.random.default_rng(seed).choice(adata.var_names, 40, replace=False))
    assert_same(adata.layers["regressed"], adata.X)


@pytest.mark.parametrize("kind", ["dense", "float64", "csc", "read_only"])
def test_storage_and_threads_do_not_matter(kind):
    adata, gene_set = simulate_cell_cycle(n_cells=150, n_genes=400, n_driven=60)
    result = sam.pp.regress_gene_set(convert_storage(adata, kind), gene_set, n_jobs=1, copy=True)
    assert_same(result, sam.pp.regress_gene_set(adata, gene_set, copy=True), atol=2e-3)
    assert_same(result.X, adata.X)


@pytest.mark.parametrize("file_format", FORMATS)
def test_means_are_kept_and_results_saved(tmp_path, file_format):
    adata, gene_set = simulate_cell_cycle(n_cells=150, n_genes=400, n_driven=60)
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata, base=2)
    sam.pp.regress_gene_set(adata, gene_set, key_added="flat")
    np.testing.assert_allclose(adata.layers["flat"].mean(axis=0), adata.X.toarray().mean(axis=0), atol=1e-4)
    assert_same(write_and_read(adata, tmp_path, file_format), adata)
    with pytest.raises(ValueError, match="overwrite its input"):
        sam.pp.regress_gene_set(adata, gene_set, layer="flat", key_added="flat")


@pytest.mark.parametrize(("genes", "message"), [(["Nope"], "not in adata.var_names"), (["Gene1"], "At least 3")])
def test_bad_lists(genes, message):
    adata = simulate_cell_types()
    with pytest.raises(ValueError, match=message):
        sam.pp.regress_gene_set(adata, genes)
    assert_same(adata, simulate_cell_types())
