"""Run the whole pipeline on the olfactory epithelium, and report which of the three published fates it finds.

    python benchmarks/olfactory.py fletcher_1000.h5ad [n_seeds]

The file holds the counts of Fletcher et al. (2017; GSE95601) as prepared by Perraudeau et al. (2017): 849 cells and
1,000 genes, with `bio`, `batch` and the QC measures in `obs`, and `housekeeping` and `positive_control` in `var`.
The published cell types, `obs['label']`, serve only to name what is found.
"""

import logging
import sys
import time

import anndata as ad

import scanpy_sam as sam

#: The published types along each lineage, in order, and those in which it may end.
PATHS = {
    "neurons": ["HBC", "HBC1", "HBC2", "GBC", "INP1", "INP2", "INP3", "iOSN", "mOSN"],
    "microvillous": ["HBC", "HBC1", "HBC2", "GBC", "MVC1", "MVC2"],
    "sustentacular": ["HBC", "HBC1", "HBC2", "iSUS", "mSUS"],
}
ENDS = {
    "mOSN": "neurons",
    "MVC1": "microvillous",
    "MVC2": "microvillous",
    "iSUS": "sustentacular",
    "mSUS": "sustentacular",
}
STEM_MARKERS = ["Trp63", "Krt14"]


def run_pipeline(adata, seed):
    sam.pp.filter_cells_qc(adata)
    sam.pp.filter_genes_detected(adata)
    sam.pp.scone(adata, "auto", "bio", "batch", "housekeeping", "positive_control", rng=seed)
    sam.tl.sam(adata, layer="scone", rng=seed)
    sam.tl.slingshot(adata, root_genes=STEM_MARKERS, rng=seed)


def print_fates(adata):
    """A lineage's type is the commonest among its last cells; '?' if the authors excluded most of those."""
    for index, row in enumerate(adata.uns["slingshot"]["support"].itertuples()):
        times = adata.obs[f"slingshot_pseudotime_{index + 1}"]
        members = times[adata.obsm["slingshot_weights"][:, index] > 0.5]
        labels = adata.obs.loc[members.nlargest(max(10, len(members) // 20)).index, "label"]
        label = labels.mode()[0] if labels.notna().mean() >= 0.5 else "?"
        line = f"  {ENDS.get(label, 'other'):14}{label:5} support {row.support:.2f}"
        if path := PATHS.get(ENDS.get(label)):
            stages = adata.obs["label"].astype(object).map({name: rank for rank, name in enumerate(path)})
            line += f", Spearman with the published order {stages.corr(times, method='spearman'):.2f}"
        print(line)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    logging.getLogger("scanpy_sam").setLevel(logging.ERROR)
    counts = ad.read_h5ad(sys.argv[1])
    for seed in range(int(sys.argv[2]) if len(sys.argv) > 2 else 1):
        adata, start = counts.copy(), time.perf_counter()
        run_pipeline(adata, seed)
        print(f"seed {seed}: {time.perf_counter() - start:.1f} s; {adata.n_obs} of {counts.n_obs} cells kept")
        print_fates(adata)
