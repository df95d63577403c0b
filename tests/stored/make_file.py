"""Make the file of the current format, on Python 3.11: `PYTHONPATH=tests python tests/stored/make_file.py`.

Each file stands for those that users have saved with a release, so it is never made again. It is compressed as a whole,
since most of so small an h5ad file is padding.
"""

import gzip
import sys
import tempfile
from pathlib import Path

from contract.calls import CALLS, PROCEDURE, RSEC, WRITERS, run_call, simulate_counts

import scanpy_sam as sam
from scanpy_sam._anndata import FORMAT

FILE = Path(__file__).with_name(f"format_{FORMAT}.h5ad.gz")

#: What these gave at the time is kept in uns['expected'].
GETTERS = {
    "coclustering": lambda adata: sam.get.coclustering(adata, adata.obs_names[:8]).to_numpy(),
    "gene_trends": lambda adata: sam.get.gene_trends(adata, ["gene0", "gene10"], n_points=4),
    "gene_weights": sam.get.gene_weights,
    "lineage_genes": lambda adata: sam.get.lineage_genes(adata, "association"),
    "lineages": sam.get.lineages,
    "markers": lambda adata: sam.get.markers(adata, n_genes=3),
    "markers_by_node": lambda adata: sam.get.markers(adata, key="nodes", n_genes=3),
    "smoothed": lambda adata: sam.get.smoothed(adata, ["gene0", "gene10"]),
    "nacc": sam.metrics.nacc,
}


def run_analysis():
    adata, reference = simulate_counts(100, 40), simulate_counts(100, 40)
    sam.tl.sam(reference, n_comps=5)
    sam.tl.slingshot(reference, "cluster", start="0")
    options = {
        "pp.scone_apply": {"procedure": PROCEDURE, "key_added": "applied"},
        "tl.project": {"reference": reference, "key_added": "placed"},
    }
    for name in WRITERS:
        run_call(name, adata, **options.get(name, {}))
    # Runs that stop after their first step, and results of another shape.
    sam.tl.rsec_cluster_many(adata, **RSEC, key_added="candidates")
    sam.tl.slingshot_lineages(adata, "cluster", start="0", key_added="tree")
    sam.tl.markers(adata, "cluster", contrast="dendrogram", key_added="nodes")
    sam.tl.lineage_genes(adata, "start_end")
    adata.uns["expected"] = {name: read(adata) for name, read in GETTERS.items()}
    adata.uns["plots"] = [name for name, call in CALLS.items() if name.startswith("pl.") and call.on_adata]
    return adata


def main():
    if FILE.exists():
        sys.exit(f"{FILE} exists, and must stay as it is.")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "saved.h5ad"
        run_analysis().write_h5ad(path)
        FILE.write_bytes(gzip.compress(path.read_bytes(), mtime=0))


if __name__ == "__main__":
    main()
