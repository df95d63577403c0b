"""From counts to lineage genes at the defaults: QC, scone, SAM, RSEC, markers, Slingshot and GAMs."""

import re
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from helpers import assert_same, write_and_read
from scipy.special import expit

import scanpy_sam as sam

QC_KEYS = ["NREADS", "RALIGN", "PCT_INTRONIC_BASES"]


def simulate_experiment(seed, n_lineages=2):
    """A branching tree, blurred by three batches and by RNA quality, with 30 failed cells and 10 silent genes."""
    tree, rng = sam.datasets.branching(800, 400, n_lineages=n_lineages, rng=seed), np.random.default_rng(seed)
    n_cells, n_genes = tree.shape
    batch, quality = rng.integers(3, size=n_cells), rng.normal(size=n_cells)
    failed = rng.permutation(n_cells) < 30
    capture = expit(1 + rng.normal(0, 1, (3, n_genes))[batch] + np.outer(quality, rng.normal(0, 1, n_genes)))
    counts = rng.binomial(tree.X.toarray().astype(int), capture * np.where(failed, 0.05, 1)[:, None])
    counts[:, np.flatnonzero(~tree.var["true_changing"])[:10]] = 0
    obs = tree.obs.drop(columns="cluster").assign(
        batch=pd.Categorical(batch),
        failed=failed,
        NREADS=1e6 * tree.obs["true_size_factor"],
        RALIGN=90 + 2 * (quality + rng.normal(0, 0.1, n_cells)),
        PCT_INTRONIC_BASES=expit(-1.5 - 0.3 * (quality + rng.normal(0, 0.1, n_cells))),
    )
    return ad.AnnData(sp.csr_matrix(counts, dtype=np.float32), obs=obs, var=tree.var, obsm=dict(tree.obsm))


def run_pipeline(adata):
    """Only the choice of the root uses the truth."""
    sam.pp.filter_cells_qc(adata)
    sam.pp.filter_genes_detected(adata)
    sam.pp.scone(adata, qc_keys=QC_KEYS, batch_key="batch")
    sam.tl.sam(adata, layer="scone")
    sam.tl.rsec(adata)
    sam.tl.markers(adata, "rsec")
    root = adata.obs.groupby("rsec", observed=True)["true_time"].mean().idxmin()
    sam.tl.slingshot(adata, "rsec", start=root)
    sam.tl.fit_gam(adata)
    sam.tl.lineage_genes(adata, test="association")
    sam.tl.lineage_genes(adata, test="pattern")
    return adata


def get_significant_genes(table):
    return table.loc[table["pvals_adj"] < 0.05, "names"].unique()


@pytest.fixture(scope="module")
def raw():
    return simulate_experiment(0)


@pytest.fixture(scope="module")
def result(raw):
    return run_pipeline(raw.copy())


def test_only_failed_cells_and_silent_genes_are_lost(raw, result):
    assert list(result.obs_names) == list(raw.obs_names[~raw.obs["failed"]])
    assert result.n_vars == raw.n_vars - 10
    assert_same(result.X, raw[result.obs_names, result.var_names].X)


def test_the_top_ranked_procedure_removes_batch_and_quality(result):
    best = result.uns["scone"]["scores"].iloc[0]
    assert (best["factors"], best["batch"]) == ("qc", "batch")
    neighbours = result.obsp["distances"].indices.reshape(result.n_obs, -1)
    batch = result.obs["batch"].to_numpy()
    assert (batch[neighbours] == batch[:, None]).mean() < 0.4  # a third if perfectly mixed


def test_clusters_are_marked_by_changing_genes(result):
    assert result.obs["rsec"].notna().mean() > 0.8
    best = sam.get.markers(result).groupby("group", observed=True).head(5)
    assert result.var.loc[best["names"], "true_changing"].mean() > 0.95


def test_the_planted_lineages_are_recovered(result):
    obs, fates = result.obs, []
    for name, path in sam.get.lineages(result).items():
        tip = obs.loc[obs["rsec"] == path[-1], "true_lineage"]
        fates.append(tip.mode()[0])
        assert (tip == fates[-1]).mean() > 0.95
        assert obs[f"slingshot_pseudotime_{name}"].corr(obs["true_time"], method="spearman") > 0.95
    assert sorted(fates) == ["1", "2"]
    late = obs[obs["true_time"] > 0.75]
    fate_of = dict(zip(sam.get.lineages(result), fates, strict=True))
    assert (late["slingshot_lineage"].astype(str).map(fate_of) == late["true_lineage"].astype(str)).mean() > 0.95


@pytest.mark.parametrize(("test", "truth"), [("association", "true_changing"), ("pattern", "true_differs")])
def test_the_planted_genes_are_found(result, test, truth):
    is_true = result.var.loc[get_significant_genes(sam.get.lineage_genes(result, test=test)), truth]
    assert is_true.sum() > 0.8 * result.var[truth].sum()
    assert is_true.mean() > 0.85


def test_the_analysis_survives_saving(result, tmp_path):
    saved = write_and_read(result, tmp_path, "h5ad")
    assert sam.get.lineages(saved) == sam.get.lineages(result)
    assert_same(saved.uns["scone"]["scores"], result.uns["scone"]["scores"])
    assert_same(sam.get.markers(saved), sam.get.markers(result))
    assert_same(sam.get.lineage_genes(saved, test="pattern"), sam.get.lineage_genes(result, test="pattern"))
    group = saved.obs["rsec"].cat.categories[0]
    assert len(sc.get.rank_genes_groups_df(saved, group)) == result.n_vars


@pytest.mark.filterwarnings("ignore:.*non-interactive")
def test_the_readme_pipeline_runs_on_a_file_of_counts(tmp_path, monkeypatch):
    readme = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
    counts = sam.datasets.branching(400, 300)
    earliest_genes = counts.to_df().corrwith(counts.obs["true_time"]).nsmallest(2).index
    counts.var = counts.var.rename(index=dict(zip(earliest_genes, ["Cd34", "Flt3"], strict=True)))
    monkeypatch.chdir(tmp_path)
    with ad.settings.override(allow_write_nullable_strings=True):
        ad.AnnData(counts.X, obs=counts.obs[[]], var=counts.var[[]]).write_h5ad("counts.h5ad")
    # umap-learn compiles for ten seconds, and only the plots read its layout.
    monkeypatch.setattr(sc.tl, "umap", lambda adata: adata.obsm.update(X_umap=adata.obsm["X_sam"][:, :2]))

    namespace = {}
    exec("".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)), namespace)

    adata = namespace["adata"]
    assert len(sam.get.lineages(adata)) == 2
    assert adata.obs["slingshot_pseudotime"].corr(counts.obs["true_time"], method="spearman") > 0.9
    assert counts.var.loc[sam.get.lineage_genes(adata)["names"].head(50), "true_changing"].all()
