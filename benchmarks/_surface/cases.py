"""A row for every public function, and for each option that is a method of its own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd

import scanpy_sam as sam

from . import peers
from .data import GENE_SETS, N_GENES, PROGRAMME


@dataclass(frozen=True)
class Case:
    function: str
    #: The arguments that follow adata, or a function of adata that returns them all.
    args: tuple | Callable = ()
    options: dict = field(default_factory=dict)
    #: What tells it from the function's other rows, or from its defaults.
    variant: str = ""
    #: What the call reads: "logs" or "counts" in X, or None for stored results, whatever the storage.
    reads: str | None = None
    #: The row whose results it needs.
    after: str | None = None
    peers: tuple | list = ()

    @property
    def name(self):
        return f"{self.function} {self.variant}".strip()

    def prepare(self, adata):
        part, short = self.function.split(".")
        args = self.args(adata) if callable(self.args) else (adata, *self.args)
        return lambda: getattr(getattr(sam, part), short)(*args, **self.options)


logs, counts = partial(Case, reads="logs"), partial(Case, reads="counts")


def build_normalization_case(method, competitors=(), **options):
    return counts("pp.log_normalize", (method,), options, method, peers=competitors)


def get_shape(adata):
    return adata.shape


FROM_ROOT = ("cluster",), {"start": "0"}
BY_CONDITION = ("cluster",), {"condition_key": "treatment", "sample_key": "batch", "reference": 0}
ZINB = {"mask_var": np.arange(N_GENES) < 100, "max_iter": 10}
CORRUPTION = pd.DataFrame({"fraction": [0, 0.5, 1], "ARI": [0.9, 0.8, 0.0]})
_ROWS = [
    counts("pp.filter_genes_detected", peers=[peers.FILTER_GENES]),
    counts("pp.filter_cells_qc", peers=[peers.FILTER_CELLS]),
    logs("pp.qc_pca", peers=[peers.QC_PCA]),
    build_normalization_case("total", [peers.TOTAL]),
    build_normalization_case("housekeeping", housekeeping="flat"),
    build_normalization_case("upper_quartile", peers.build_scaling_peers("upperquartile")),
    build_normalization_case("tmm", peers.build_scaling_peers("TMM")),
    build_normalization_case("deseq", peers.build_scaling_peers("RLE")),
    build_normalization_case("full_quantile", peers.build_normalization_peers("quantile")),
    build_normalization_case("loess", peers.build_normalization_peers("cyclicloess")),
    counts("pp.recipe_sam", peers=[peers.RECIPE]),
    logs("pp.adjust", (), {"covariates": ["RALIGN"]}, peers=peers.COVARIATE),
    logs("pp.adjust", (), {"batch_key": "batch", "combat": True}, "ComBat", peers=[peers.COMBAT]),
    counts("pp.ruv", ("g",), {"negative_controls": "flat"}, "g"),
    counts("pp.ruv", ("r",), {"bio_key": "cluster"}, "r"),
    counts("pp.ruv", ("s",), {"bio_key": "cluster"}, "s"),
    logs("pp.scone", (), {"batch_key": "batch"}),
    logs("pp.scone_apply", ("tmm,no_uv,no_bio,batch",), after="pp.scone"),
    logs("pp.regress_gene_set", (PROGRAMME,), peers=[peers.ONE_SCORE]),
    logs("pp.highly_variable_genes", (), {"n_top_genes": 500}, peers=[peers.DISPERSIONS]),
    logs("tl.sam", peers=[peers.SC_SAM, peers.GENES_PCA_NEIGHBORS]),
    logs("tl.sam", (), {"flavor": "paper", "max_iter": 3}, "paper, 3 rounds", peers=[peers.SC_SAM_PAPER]),
    logs(
        "tl.project", lambda adata: (adata.copy(), adata), {"labels": "cluster"}, after="tl.sam", peers=[peers.TRANSFER]
    ),
    counts("tl.zinbwave", (), ZINB, "100 genes, 10 iterations"),
    Case("tl.gsea", (GENE_SETS,), after="tl.sam", peers=peers.GSEA),
    Case("tl.hdbknn", after="tl.sam", peers=[peers.HDBSCAN_AND_VOTE]),
    Case("tl.rsec_cluster_many", after="tl.sam"),
    Case("tl.rsec_consensus", after="tl.rsec_cluster_many"),
    logs("tl.rsec_merge", after="tl.rsec_consensus"),
    logs("tl.rsec", after="tl.sam"),
    logs("tl.markers", ("cluster",), peers=[*peers.build_limma_peers(voom=False), peers.T_TEST]),
    counts("tl.markers", ("cluster",), {"method": "voom"}, "voom", peers=peers.build_limma_peers(voom=True)),
    counts("tl.differential_expression", *BY_CONDITION),
    Case("tl.differential_abundance", *BY_CONDITION),
    Case("tl.slingshot_lineages", *FROM_ROOT, after="tl.sam", peers=[peers.build_slingshot_peer("getLineages")]),
    Case("tl.slingshot_curves", after="tl.slingshot", peers=[peers.build_slingshot_peer("getCurves")]),
    Case("tl.slingshot", *FROM_ROOT, after="tl.sam", peers=[peers.build_slingshot_peer("slingshot")]),
    logs("tl.fit_gam", after="tl.slingshot", peers=peers.GAM),
    logs("tl.lineage_genes", after="tl.fit_gam", peers=[peers.ASSOCIATION]),
    Case("tl.trend_clusters", after="tl.lineage_genes"),
    Case("tl.lineage_abundance", (), BY_CONDITION[1], after="tl.slingshot"),
    Case("get.coclustering", lambda adata: (adata, adata.obs_names[:5000]), {}, "≤ 5,000 cells", after="tl.rsec_merge"),
    Case("get.gene_trends", after="tl.lineage_genes"),
    Case("get.gene_weights", after="tl.sam"),
    Case("get.lineage_abundance", after="tl.lineage_abundance"),
    Case("get.lineage_genes", after="tl.lineage_genes"),
    Case("get.lineages", after="tl.slingshot"),
    Case("get.markers", after="tl.markers", peers=[peers.MARKER_TABLE]),
    Case("get.differential_expression", after="tl.differential_expression"),
    Case("get.differential_abundance", after="tl.differential_abundance"),
    logs("get.smoothed", after="tl.sam", peers=[peers.SMOOTHED]),
    Case("metrics.adjacency_error", (), {"second_key": "neighbors"}, after="tl.sam"),
    Case("metrics.ari_by_label", ("cluster", "batch"), peers=[peers.ARI]),
    Case("metrics.modularity", after="tl.sam", peers=[peers.LOUVAIN]),
    Case("metrics.nacc", after="tl.sam", peers=[peers.TRANSITIVITY]),
    logs("metrics.sensitivity"),
    logs("metrics.spatial_dispersion", after="tl.sam", peers=[peers.SPATIAL_DISPERSION]),
    logs("metrics.stability", (), {"n_starts": 2}, "2 starts"),
    Case("datasets.batches", get_shape),
    Case("datasets.branching", get_shape),
    counts("datasets.corrupt"),
    Case("datasets.noise", get_shape),
    Case("pl.assembly", after="tl.sam"),
    Case("pl.clusterings", after="tl.rsec_merge"),
    Case("pl.coclustering", after="tl.rsec_merge"),
    Case("pl.convergence", after="tl.sam"),
    Case("pl.corruption", lambda _: (CORRUPTION,)),
    Case("pl.explore", variant="without a browser", after="tl.sam"),
    logs("pl.gene_trends", after="tl.lineage_genes"),
    Case("pl.gsea", after="tl.gsea"),
    Case("pl.lineage_density", after="tl.lineage_abundance"),
    Case("pl.lineage_order", after="tl.slingshot"),
    logs("pl.marker_heatmap", after="tl.markers", peers=[peers.MATRIX_PLOT]),
    Case("pl.volcano", ("0",), after="tl.differential_expression"),
    Case("pl.composition", after="tl.differential_abundance"),
    Case("pl.merge_tree", after="tl.rsec_merge"),
    Case("pl.qc_association", ("batch",), after="pp.qc_pca"),
    Case("pl.qc_by_batch", ("batch", ["RALIGN"]), peers=[peers.VIOLIN]),
    Case("pl.qc_pcs", ("batch",), after="pp.qc_pca"),
    logs("pl.rle", ("batch",)),
    Case("pl.scone_biplot", after="pp.scone"),
    Case("pl.scone_ranking", after="pp.scone"),
    Case("pl.silhouettes", after="tl.rsec_merge"),
    Case("pl.slingshot_curves", after="tl.slingshot", peers=[peers.CELLS_ALONE]),
    Case("pl.slingshot_tree", after="tl.slingshot", peers=[peers.CELLS_ALONE]),
    Case("pl.trend_clusters", after="tl.trend_clusters"),
    Case("pl.trend_heatmap", after="tl.lineage_genes"),
    Case("pl.weights", after="tl.sam"),
    Case("pl.weights_vs_dispersion", after="tl.sam"),
    counts("pl.zero_inflation", ("batch",)),
]
CASES = {case.name: case for case in _ROWS}
