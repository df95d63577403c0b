"""One minimal call of every public function, on one tiny data set. A new function needs a line in CALLS."""

import inspect
from functools import cache
from importlib.util import find_spec

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import scanpy_sam as sam

GENES = [f"gene{j}" for j in range(12)]
GENE_SETS = {"first": GENES, "T/NK": [f"gene{j}" for j in range(20, 40)]}
RSEC = {"k": [3, 5], "n_pcs": 5, "n_subsamples": 10}
PROCEDURE = "total,no_uv,no_bio,batch"
DESIGN = {"condition_key": "batch", "sample_key": "true_lineage", "reference": "a/b"}


def list_public_names():
    return [f"{part}.{name}" for part in sam.__all__ for name in getattr(sam, part).__all__]


def get_function(name):
    part, short = name.split(".")
    return getattr(getattr(sam, part), short)


def has_parameter(name, option):
    return option in inspect.signature(get_function(name)).parameters


class Call:
    """The arguments that follow adata; one that is a function is called first.

    `after` is the step whose results it needs. A writer is given just those; a reader, the results of every step.
    """

    def __init__(self, *args, after=None, on_adata=True, **options):
        self.args, self.after, self.on_adata, self.options = args, after, on_adata, options


#: Writers are in an order in which they can all run on one object.
CALLS = {
    "pp.filter_cells_qc": Call(),
    "pp.filter_genes_detected": Call(),
    "pp.qc_pca": Call(),
    "pp.log_normalize": Call(method="tmm"),
    "pp.adjust": Call(batch_key="batch"),
    "pp.ruv": Call(negative_controls="flat"),
    "pp.scone": Call(batch_key="batch", scalings=["total", "tmm"], n_ruv=1, n_qc_pcs=1, n_clusters=[2, 3]),
    "pp.scone_apply": Call(PROCEDURE, after="pp.scone"),
    "pp.regress_gene_set": Call(GENES[:8]),
    "tl.zinbwave": Call(2, weights=True, tol=1e-2),
    "pp.recipe_sam": Call(),
    "pp.highly_variable_genes": Call(n_top_genes=30),
    "tl.project": Call(lambda: get_analyzed(reference=True), labels="true_lineage", pseudotime=True, align=True),
    "tl.sam": Call(),
    "tl.gsea": Call(GENE_SETS, n_permutations=20, after="tl.sam"),
    "tl.hdbknn": Call(after="tl.sam"),
    "tl.rsec_cluster_many": Call(**RSEC, after="tl.sam"),
    "tl.rsec_consensus": Call(after="tl.rsec_cluster_many"),
    "tl.rsec_merge": Call(after="tl.rsec_consensus"),
    "tl.rsec": Call(**RSEC, after="tl.sam"),
    "tl.markers": Call("cluster"),
    "tl.differential_expression": Call("cluster", **DESIGN, min_cells=2),
    "tl.differential_abundance": Call("cluster", **DESIGN),
    "tl.slingshot_lineages": Call("cluster", start="0", after="tl.sam"),
    "tl.slingshot_curves": Call(after="tl.slingshot_lineages"),
    "tl.slingshot": Call("cluster", start="0", after="tl.sam"),
    "tl.fit_gam": Call(after="tl.slingshot"),
    "tl.lineage_genes": Call(after="tl.fit_gam"),
    "tl.trend_clusters": Call(n_clusters=2, after="tl.lineage_genes"),
    "tl.lineage_abundance": Call(**DESIGN | {"sample_key": "donor"}, after="tl.slingshot"),
    "get.coclustering": Call(after="tl.rsec"),
    "get.differential_abundance": Call(after="tl.differential_abundance"),
    "get.differential_expression": Call(after="tl.differential_expression"),
    "get.gene_trends": Call("gene0", n_points=5, after="tl.fit_gam"),
    "get.gene_weights": Call(after="tl.sam"),
    "get.lineage_abundance": Call(after="tl.lineage_abundance"),
    "get.lineage_genes": Call(after="tl.lineage_genes"),
    "get.lineages": Call(after="tl.slingshot"),
    "get.markers": Call(after="tl.markers"),
    "get.smoothed": Call(GENES[:2], after="tl.sam"),
    "metrics.adjacency_error": Call(second_key="neighbors", after="tl.sam"),
    "metrics.ari_by_label": Call("cluster", "hdbknn"),
    "metrics.modularity": Call(after="tl.sam"),
    "metrics.nacc": Call(after="tl.sam"),
    "metrics.sensitivity": Call(n_repeats=2),
    "metrics.spatial_dispersion": Call(after="tl.sam"),
    "metrics.stability": Call(n_starts=2, max_iter=2),
    "datasets.batches": Call(30, 20, on_adata=False),
    "datasets.branching": Call(30, 20, on_adata=False),
    "datasets.corrupt": Call(),
    "datasets.noise": Call(30, 20, on_adata=False),
    "pl.assembly": Call(after="tl.sam"),
    "pl.clusterings": Call(after="tl.rsec"),
    "pl.coclustering": Call(after="tl.rsec"),
    "pl.composition": Call(after="tl.differential_abundance"),
    "pl.convergence": Call(after="tl.sam"),
    "pl.corruption": Call(pd.DataFrame({"fraction": [0, 0.5, 1], "ARI": [0.9, 0.8, 0.0]}), on_adata=False),
    "pl.explore": Call(),
    "pl.gene_trends": Call("gene0", after="tl.fit_gam"),
    "pl.gsea": Call(after="tl.gsea"),
    "pl.lineage_density": Call("1", after="tl.lineage_abundance"),
    "pl.lineage_order": Call(after="tl.slingshot"),
    "pl.marker_heatmap": Call(n_genes=2, after="tl.markers"),
    "pl.merge_tree": Call(after="tl.rsec"),
    "pl.qc_association": Call("batch", after="pp.qc_pca"),
    "pl.qc_by_batch": Call("batch", ["RALIGN"]),
    "pl.qc_pcs": Call("batch", after="pp.qc_pca"),
    "pl.rle": Call("batch"),
    "pl.scone_biplot": Call(after="pp.scone"),
    "pl.scone_ranking": Call(after="pp.scone"),
    "pl.silhouettes": Call(after="tl.rsec"),
    "pl.slingshot_curves": Call(after="tl.slingshot"),
    "pl.slingshot_tree": Call(after="tl.slingshot"),
    "pl.trend_clusters": Call(after="tl.trend_clusters"),
    "pl.trend_heatmap": Call(GENES[:3], lineages="1", after="tl.fit_gam"),
    "pl.volcano": Call(after="tl.differential_expression"),
    "pl.weights": Call(after="tl.sam"),
    "pl.weights_vs_dispersion": Call(after="tl.sam"),
    "pl.zero_inflation": Call("batch"),
}
#: These need a server; tests/datasets/test_studies.py checks them against one on loopback.
DOWNLOADS = ["datasets.olfactory", "datasets.schistosome"]
WRITERS = [name for name in CALLS if name.startswith(("pp.", "tl."))]
ON_ADATA = [name for name, call in CALLS.items() if call.on_adata]
READERS = [name for name in ON_ADATA if name not in WRITERS]
AVAILABLE = [name for name in CALLS if name != "pl.explore" or all(map(find_spec, ["anywidget", "jscatter"]))]


def simulate_counts(n_cells=160, n_genes=60):
    """Sparse counts along a fork, with two batches, QC metrics, a gene programme, a failed cell and a silent gene."""
    adata, rng = sam.datasets.branching(n_cells, n_genes), np.random.default_rng(0)
    values = adata.X.toarray()
    values[:, :8] += rng.poisson(rng.gamma(1, 4, (n_cells, 1)), (n_cells, 8))
    values[:, -1] = 0
    adata.X = sp.csr_matrix(values)
    adata.obs = adata.obs[["cluster", "true_lineage"]].assign(
        batch=pd.Categorical.from_codes(np.arange(n_cells) % 2, ["a/b", "$c_$"]),
        donor=pd.Categorical.from_codes(np.arange(n_cells) % 3, ["u", "v", "w"]),
        NREADS=1e6 * adata.obs["true_size_factor"],
        RALIGN=np.r_[20, rng.normal(90, 2, n_cells - 1)],
        PCT_INTRONIC_BASES=rng.uniform(0.1, 0.2, n_cells),
    )
    adata.var = pd.DataFrame({"flat": ~adata.var["true_changing"] & (np.arange(n_genes) >= 8)})
    adata.uns, adata.obsm = {}, {}
    return adata


def run_call(name, adata, **options):
    """Make the call of the table, with further options, and return what it returns."""
    if name not in AVAILABLE:
        pytest.skip("the explore extra is not installed")
    call = CALLS[name]
    bound = inspect.signature(get_function(name)).bind_partial(
        *[adata] * call.on_adata, *(value() if callable(value) else value for value in call.args), **call.options
    )
    bound.arguments.update({"return_fig": True} if has_parameter(name, "return_fig") else {}, **options)
    return get_function(name)(*bound.args, **bound.kwargs)


def get_outcome(name, adata, **options):
    """What a call gives, in a form that helpers.assert_same compares: the changed adata, a value, or what is drawn."""
    returned = run_call(name, adata, **options)
    if name in WRITERS:
        assert returned is None
        return adata
    if name == "pl.explore":
        return returned.code.splitlines()[-1]  # what it draws; the lines before depend on the storage
    return extract_figure_content(returned) if name.startswith("pl.") else returned


def extract_figure_content(figure):
    """The numbers and the text in a figure, which is closed."""
    content = {}
    for i, ax in enumerate(figure.axes):
        parts = [line.get_xydata() for line in ax.lines] + [image.get_array() for image in ax.images]
        parts += [patch.get_patch_transform().transform(patch.get_path().vertices) for patch in ax.patches]
        for collection in ax.collections:
            parts += [collection.get_offsets(), *(path.vertices for path in collection.get_paths())]
            parts += [] if collection.get_array() is None else [collection.get_array()]
        content[f"numbers {i}"] = np.concatenate([[], *(np.asarray(part, float).ravel() for part in parts)])
        content[f"text {i}"] = [ax.get_title(), ax.get_xlabel(), ax.get_ylabel(), *(t.get_text() for t in ax.texts)]
    plt.close(figure)
    assert any(len(values) for key, values in content.items() if key.startswith("numbers")), "nothing is drawn"
    return content


@cache
def get_analyzed(*, reference=False):
    """The results of every writer in one object; or just those that tl.project needs of a reference."""
    adata = simulate_counts()
    for name in ["tl.sam", "tl.slingshot"] if reference else WRITERS:
        run_call(name, adata)
    return adata


def prepare_input(name):
    """A new object that is ready for the call."""
    if name not in WRITERS:
        return get_analyzed().copy()
    return get_expected(CALLS[name].after).copy() if CALLS[name].after else _get_counts().copy()


@cache
def get_expected(name):
    """The outcome of the plain call. It is shared, so leave it unchanged."""
    return get_outcome(name, prepare_input(name))


_get_counts = cache(simulate_counts)
