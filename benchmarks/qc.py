"""Run pp.filter_cells_qc on real counts, with and without planted damage.

    python benchmarks/qc.py clean | planted [data set ...]

Both need the data in ../shared/data.
"""

import logging
import sys
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp

import scanpy_sam as sam

DATA = Path(__file__).parents[2] / "shared" / "data"
UMI_DATASETS = ["pbmc_facs", "baron_mouse", "pancreas_endocrinogenesis"]
OTHER_DATASETS = ["fletcher_1000", "paul15", "mca_bladder", "planaria", "kang_pbmc", "panc8_subset", "cellbench_3cl"]
OTHER_DATASETS += ["darmanis", "pollen", "deng"]


def thin_counts(counts, probabilities, rng):
    """Keep each molecule with the probability of its gene."""
    thinned = counts.copy()
    thinned.data = rng.binomial(counts.data.astype(int), probabilities[counts.indices]).astype(np.float32)
    thinned.eliminate_zeros()
    return thinned


def set_mito_fraction(counts, is_mito, fractions, rng):
    """Replace the counts of the genes is_mito, so that they are the given fraction of each cell."""
    counts = counts @ sp.diags((~is_mito).astype(np.float32))
    means = np.ravel(counts.sum(axis=1)) * fractions / (1 - fractions) / is_mito.sum()
    mito_counts = rng.poisson(means[:, None], (len(means), is_mito.sum()))
    return sp.csr_matrix(counts + sp.csr_matrix(mito_counts) @ sp.eye(len(is_mito), format="csr")[is_mito])


def plant_damage(adata, rng):
    """Add dying cells, nuclei, shallow cells and empty droplets; give two real types little RNA or 25% mitochondria."""
    counts, names, labels = adata.X, list(adata.var_names), adata.obs["label"].astype(str).to_numpy()
    is_mito = np.array([name.upper().startswith("MT-") for name in names])
    if not is_mito.any():
        is_mito, names = np.r_[is_mito, np.ones(13, bool)], [*names, *(f"mt-{index}" for index in range(13))]
        counts = sp.hstack([counts, sp.csr_matrix((len(labels), 13))], format="csr")
        counts = set_mito_fraction(counts, is_mito, rng.beta(8, 190, len(labels)), rng)
    low_rna, high_mito = (labels == label for label in NATURAL_TYPES[adata.uns["name"]])
    intact = counts[~low_rna & ~high_mito]

    def sample_cells(fraction):
        return intact[rng.choice(intact.shape[0], int(fraction * len(labels)))]

    # A twentieth of the genes are nuclear, and stay when the cytoplasm is lost.
    retention = np.where(rng.random(len(names)) < 0.05, 0.9, 0.25)
    dying, ambient = thin_counts(sample_cells(0.1), retention, rng), np.ravel(counts.sum(axis=0)) / counts.sum()
    depths = np.median(np.ravel(counts.sum(axis=1))) / 6 * rng.lognormal(0, 0.3, len(labels) // 4)
    parts = {
        "intact": intact,
        "low-RNA type": thin_counts(counts[low_rna], np.full(len(names), 0.2), rng),
        "high-mito type": set_mito_fraction(counts[high_mito], is_mito, rng.beta(20, 60, high_mito.sum()), rng),
        "dying": set_mito_fraction(dying, is_mito, rng.uniform(0.4, 0.8, dying.shape[0]), rng),
        "nuclei": thin_counts(sample_cells(0.08), np.where(is_mito, 0.005, retention), rng),
        "a tenth of the depth": thin_counts(sample_cells(0.03), np.full(len(names), 0.1), rng),
        "empty": sp.vstack(
            [
                sp.csr_matrix(rng.multinomial(depth, ambient / ambient.sum(dtype=float) * (1 - 1e-6)))
                for depth in depths.astype(int)
            ]
        ),
    }
    planted = ad.AnnData(sp.vstack(list(parts.values()), format="csr", dtype=np.float32))
    planted.var_names = names
    planted.obs["label"] = np.repeat(list(parts), [part.shape[0] for part in parts.values()])
    return planted


NATURAL_TYPES = {
    "pbmc_facs": ("CD19+ B", "CD14+ Monocyte"),
    "baron_mouse": ("endothelial", "ductal"),
    "pancreas_endocrinogenesis": ("Alpha", "Beta"),
    "kang_pbmc": ("CD14 Mono", "B"),
    "paul15": ("2Ery", "14Mo"),
}


def read_dataset(name):
    adata = ad.read_h5ad(DATA / f"{name}.h5ad")
    adata.uns["name"] = name
    return adata


def compute_kept_percentages(adata):
    keep = pd.Series(100.0 * sam.pp.filter_cells_qc(adata, inplace=False)[0], adata.obs_names)
    return keep.groupby(adata.obs["label"], observed=True, sort=False).agg(["mean", "size"])


def report_clean(names):
    for name in names or UMI_DATASETS + OTHER_DATASETS:
        table = compute_kept_percentages(read_dataset(name))
        overall, worst = np.average(table["mean"], weights=table["size"]), table["mean"].idxmin()
        print(f"{name}: {overall:.1f}% of labelled cells kept; least {table['mean'].min():.0f}% of {worst}", flush=True)


def report_planted(names):
    rows = {}
    for name in names or UMI_DATASETS:
        adata = read_dataset(name)
        adata = adata[np.sort(np.random.default_rng(0).permutation(adata.n_obs)[:5000])].copy()
        rows[name] = compute_kept_percentages(plant_damage(adata, np.random.default_rng(0)))["mean"]
    print(pd.DataFrame(rows).round(1).to_string())


if __name__ == "__main__":
    logging.getLogger("scanpy_sam").setLevel(logging.ERROR)
    {"clean": report_clean, "planted": report_planted}[sys.argv[1]](sys.argv[2:])
