"""Other packages' ways to do our jobs.

Each `prepare` gets its own copy of the cells, puts them in the form that the peer wants, and returns the call to time.
"""

import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import sam as sam_benchmark
import scanpy as sc
import scipy.sparse as sp

from .data import GENE_SETS, N_GENES, PROGRAMME, QC_KEYS

MODULES = {"scikit-learn": "sklearn", "sc-sam": "samalg", "pyslingshot-bio": "pyslingshot"}
R_PACKAGES = {"edgeR", "limma", "mgcv"}
SPARSE, DENSE, BOTH = ("sparse",), ("dense",), ("sparse", "dense")
#: Peers that fit gene after gene get only so many.
GAM_GENES = 20


@dataclass(frozen=True)
class Peer:
    package: str
    calls: str
    prepare: Callable
    storages: tuple[str, ...] = SPARSE
    #: Whether it does the same job, or is only the nearest thing.
    same: bool = True
    #: What its time is multiplied by, if it gets only some of the genes.
    scale: float = 1

    @property
    def label(self):
        return f"{self.package} {self.calls}".strip()

    def import_package(self):
        """Import the package. Returns the number of the process that does its work, if that is another."""
        if self.package in R_PACKAGES:
            run_r(f"suppressMessages(library({self.package}))")
            return get_r_session().pid
        if self.package == "pyslingshot-bio":
            load_pyslingshot()
        else:
            import_module(MODULES.get(self.package, self.package))
        return None


@cache
def get_installed_version(package):
    """None for a package that is not installed."""
    if package not in R_PACKAGES:
        return version(package) if find_spec(MODULES.get(package, package)) else None
    if not shutil.which("Rscript"):
        return None
    command = ["Rscript", "-e", f"cat(format(packageVersion('{package}')))"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout or None


def bind_arguments(function, *args, **options):
    """The `prepare` of a function that takes adata as it is."""
    return lambda adata: partial(function, adata, *args, **options)


# R


@cache
def get_r_session():
    return subprocess.Popen(["R", "--no-echo", "--vanilla"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def run_r(code):
    print(f"invisible(suppressWarnings({{{code}; NULL}})); cat('done\\n')", file=get_r_session().stdin, flush=True)
    if get_r_session().stdout.readline() != "done\n":
        raise RuntimeError(f"R stopped at {code}")


def build_r_peer(package, calls, code, inputs=lambda adata: {"y": adata.X}, **options):
    """A peer in R, where each of the inputs is a matrix with a column for each cell."""

    def prepare(adata):
        run_r("rm(list = ls())")
        for name, values in inputs(adata).items():
            with tempfile.NamedTemporaryFile() as file:
                np.asarray(values, np.float32).tofile(file.name)
                run_r(f"{name} <- readBin('{file.name}', 'double', {values.size}, size = 4)")
            run_r(f"dim({name}) <- c({values.shape[1]}, {len(values)})")
        run_r("gc()")
        return partial(run_r, code)

    return Peer(package, calls, prepare, DENSE, **options)


# Filters and normalisation


def _filter_outliers(adata):
    sc.pp.calculate_qc_metrics(adata, percent_top=None, inplace=True)
    measures = np.log1p(adata.obs[["NREADS", "RALIGN", "total_counts", "n_genes_by_counts"]])
    distances = measures - measures.median()
    return adata[(distances > -4.5 * distances.abs().median()).all(axis=1)].copy()


def _run_two_pcas(adata):
    sc.pp.scale(adata, zero_center=False)
    return sc.pp.pca(adata, n_comps=5), sc.pp.pca(sc.pp.scale(adata.obs[QC_KEYS].to_numpy(copy=True)), n_comps=2)


def _add_normalized_layer(adata):
    adata.layers["normalized"] = adata.X.copy()
    sc.pp.normalize_total(adata, layer="normalized")
    sc.pp.log1p(adata, layer="normalized")


def _score_and_regress(adata):
    sc.tl.score_genes(adata, PROGRAMME)
    sc.pp.regress_out(adata, "score")


def _prepare_edgepython_scaling(adata, method, offset):
    from edgepython import calc_norm_factors, cpm

    y = adata.X.T + np.float64(offset)
    return lambda: cpm(y, y.sum(axis=0) * calc_norm_factors(y, method=method, p=0.95), log=True)


def build_scaling_peers(method):
    """Factors, and logarithms by them. The zeros would leave no upper quartile, and no gene for RLE."""
    offset = int(method == "RLE")
    code = f"cpm(y, lib.size = colSums(y) * calcNormFactors(y, method = '{method}', p = 0.95), log = TRUE)"
    return (
        Peer("edgepython", "", partial(_prepare_edgepython_scaling, method=method, offset=offset), DENSE),
        build_r_peer("edgeR", "", code, lambda adata: {"y": adata.X + offset}),
    )


def _prepare_pylimma_normalization(adata, method):
    from pylimma import normalize_between_arrays

    return lambda: normalize_between_arrays(np.log1p(adata.X.T), method)


def build_normalization_peers(method):
    return (
        Peer("pylimma", "", partial(_prepare_pylimma_normalization, method=method), DENSE),
        build_r_peer("limma", "", f"normalizeBetweenArrays(log1p(y), '{method}')"),
    )


def _prepare_pylimma_covariate(adata):
    from pylimma import remove_batch_effect

    return partial(remove_batch_effect, adata.X.T, covariates=adata.obs[["RALIGN"]].to_numpy())


def _build_sc_sam_model(adata):
    from samalg import SAM

    return SAM(counts=adata, inplace=True)


FILTER_GENES = Peer("scanpy", "`filter_genes`", bind_arguments(sc.pp.filter_genes, min_cells=3), BOTH)
FILTER_CELLS = Peer("scanpy", "QC metrics, MAD limits", bind_arguments(_filter_outliers), BOTH)
QC_PCA = Peer("scanpy", "`scale`, `pca`", bind_arguments(_run_two_pcas), BOTH)
TOTAL = Peer("scanpy", "`normalize_total`, `log1p`", bind_arguments(_add_normalized_layer), BOTH)
RECIPE = Peer("sc-sam", "`preprocess_data`", lambda adata: _build_sc_sam_model(adata).preprocess_data)
COVARIATE = (
    Peer("scanpy", "`regress_out`", bind_arguments(sc.pp.regress_out, "RALIGN"), BOTH),
    Peer("pylimma", "`remove_batch_effect`", _prepare_pylimma_covariate, DENSE),
    build_r_peer(
        "limma",
        "`removeBatchEffect`",
        "removeBatchEffect(y, covariates = t(x))",
        lambda adata: {"y": adata.X, "x": adata.obs[["RALIGN"]]},
    ),
)
COMBAT = Peer("scanpy", "`combat`", bind_arguments(sc.pp.combat, "batch"), DENSE)
ONE_SCORE = Peer("scanpy", "`score_genes`, `regress_out`", bind_arguments(_score_and_regress), BOTH, same=False)


# SAM and its tools


def _prepare_sc_sam_paper(adata):
    """But for the cosine distance: any other takes a slower search."""
    settings = {"weight_PCs": True, "weight_mode": "dispersion", "max_iter": 3}
    return partial(_build_sc_sam_model(adata).run, projection=None, verbose=False, **settings)


def _prepare_spatial_dispersions(adata):
    adata.layers["X_disp"] = adata.X
    return _build_sc_sam_model(adata).dispersion_ranking_NN


def _transfer_labels(adata):
    from sklearn.neighbors import KNeighborsClassifier

    classifier = KNeighborsClassifier(15, n_jobs=-1).fit(adata.obsm["X_sam"], adata.obs["cluster"].cat.codes)
    return lambda: classifier.predict(adata.X @ adata.varm["sam_loadings"])


def _run_hdbscan_and_vote(adata):
    from hdbscan import HDBSCAN
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.preprocessing import normalize

    points = normalize(adata.obsm["X_sam"])
    labels = HDBSCAN(10).fit_predict(points)
    outliers = labels < 0
    if 0 < outliers.sum() < len(labels) - 20:
        KNeighborsClassifier(20, n_jobs=-1).fit(points[~outliers], labels[~outliers]).predict(points[outliers])


def _prepare_gseapy(adata):
    from gseapy import prerank

    return partial(prerank, adata.var["sam_weight"].astype(float), GENE_SETS, threads=2, no_plot=True)


def _prepare_pyfgsea(adata):
    from pyfgsea import run_gsea

    return partial(run_gsea, adata.var["sam_weight"].astype(float), GENE_SETS, nperm_nes=1000, score_type="pos")


def _compute_neighborhood_means(adata):
    edges = (adata.obsp["distances"] != 0).astype(np.float32) + sp.eye(adata.n_obs, dtype=np.float32)
    return edges.multiply(1 / edges.sum(axis=1)).tocsr() @ adata.X


def _run_igraph(adata, method):
    from igraph import Graph

    edges = np.column_stack(adata.obsp["distances"].nonzero())
    return getattr(Graph(adata.n_obs, edges).simplify(), method)()


def _prepare_ari(adata):
    from sklearn.metrics import adjusted_rand_score

    return partial(adjusted_rand_score, adata.obs["cluster"], adata.obs["batch"])


DISPERSIONS = Peer(
    "scanpy", "`highly_variable_genes`", bind_arguments(sc.pp.highly_variable_genes, n_top_genes=500), BOTH, same=False
)
SC_SAM = Peer("sc-sam", "`run`", bind_arguments(sam_benchmark.sc_sam))
SC_SAM_PAPER = Peer("sc-sam", "`run`", _prepare_sc_sam_paper)
GENES_PCA_NEIGHBORS = Peer("scanpy", "genes, PCA, neighbours", bind_arguments(sam_benchmark.scanpy), same=False)
TRANSFER = Peer("scikit-learn", "neighbours' vote", _transfer_labels, same=False)
HDBSCAN_AND_VOTE = Peer("hdbscan", "and neighbours' vote", bind_arguments(_run_hdbscan_and_vote))
GSEA = (Peer("pyfgsea", "", _prepare_pyfgsea), Peer("gseapy", "`prerank`", _prepare_gseapy))
SMOOTHED = Peer("scipy", "sparse product", bind_arguments(_compute_neighborhood_means), BOTH)
SPATIAL_DISPERSION = Peer("sc-sam", "`dispersion_ranking_NN`", _prepare_spatial_dispersions)
LOUVAIN = Peer("igraph", "Louvain", bind_arguments(_run_igraph, "community_multilevel"))
TRANSITIVITY = Peer(
    "igraph", "undirected transitivity", bind_arguments(_run_igraph, "transitivity_avglocal_undirected"), same=False
)
ARI = Peer("scikit-learn", "`adjusted_rand_score`", _prepare_ari, same=False)


# Markers


def _build_design(adata):
    return pd.get_dummies(adata.obs["cluster"]).to_numpy(float)


def _prepare_pylimma_markers(adata, voom):
    import pylimma

    design = _build_design(adata)
    n = design.shape[1]

    def run_pylimma():
        y = pylimma.voom(adata.X.T, design) if voom else {"E": adata.X.T, "weights": None}
        fit = pylimma.lm_fit(y["E"], design, weights=y["weights"])
        fit = pylimma.e_bayes(pylimma.contrasts_fit(fit, (n * np.eye(n) - 1) / (n - 1)), trend=not voom)
        return [pylimma.top_table(fit, coef=j, number=N_GENES) for j in range(n)]

    return run_pylimma


def build_limma_peers(*, voom):
    """Each cluster against the mean of the others, with sorted tables."""
    code = (
        f"design <- t(x); n <- ncol(design); fit <- lmFit({'voom(y, design)' if voom else 'y'}, design); "
        f"fit <- eBayes(contrasts.fit(fit, (n * diag(n) - 1) / (n - 1)), trend = {int(not voom)} > 0); "
        "lapply(1:n, function(j) topTable(fit, j, Inf))"
    )
    return (
        Peer("pylimma", "", partial(_prepare_pylimma_markers, voom=voom), DENSE),
        build_r_peer("limma", "", code, lambda adata: {"y": adata.X, "x": _build_design(adata)}),
    )


T_TEST = Peer("scanpy", "t-test", bind_arguments(sc.tl.rank_genes_groups, "cluster", method="t-test"), BOTH, same=False)
MARKER_TABLE = Peer("scanpy", "`rank_genes_groups_df`", bind_arguments(sc.get.rank_genes_groups_df, None))


# Lineages


@cache
def load_pyslingshot():
    from slingshot import load_peer

    return load_peer(Path(find_spec("pyslingshot").origin).parents[1])


def _prepare_pyslingshot(adata, step):
    """On the five columns that we take by default."""
    peer, cells = load_pyslingshot(), (adata.obsm["X_sam"][:, :5], adata.obs["cluster"].astype(int).to_numpy())
    if step == "getCurves":
        return partial(peer.getCurves, peer.getLineages(*cells, start_cluster=0))
    return partial(getattr(peer, step), *cells, start_cluster=0)


def build_slingshot_peer(step):
    return Peer("pyslingshot-bio", f"`{step}`", partial(_prepare_pyslingshot, step=step))


def _build_gam_inputs(adata):
    counts = adata.layers["counts"]
    return {
        "y": counts[:, :: N_GENES // GAM_GENES],
        "times": adata.obs.filter(like="slingshot_pseudotime_").fillna(0).to_numpy(float),
        "weights": np.asarray(adata.obsm["slingshot_weights"], float),
        "depth": np.log(counts.sum(axis=1, keepdims=True)),
    }


def _prepare_pytradeseq_fit(adata):
    from pytradeseq import fitGAM

    y, times, weights, depth = _build_gam_inputs(adata).values()
    return partial(fitGAM, y.T, pseudotime=times, cellWeights=weights, offset=depth.ravel(), verbose=False)


def _prepare_pytradeseq_test(adata):
    from pytradeseq import associationTest

    return partial(associationTest, _prepare_pytradeseq_fit(adata)())


_MGCV = (
    "fate <- max.col(t(weights)); time <- times[cbind(fate, seq_along(fate))]; fate <- factor(fate); "
    "model <- n ~ fate + s(time, by = fate, bs = 'cr', k = 6, id = 1) + offset(depth[1, ]); "
    "for (j in seq_len(nrow(y))) gam(model, nb(), list(n = y[j, ]))"
)
GAM = (
    Peer("pytradeseq", "`fitGAM`", _prepare_pytradeseq_fit, DENSE, scale=N_GENES / GAM_GENES),
    build_r_peer("mgcv", "`gam`", _MGCV, _build_gam_inputs, scale=N_GENES / GAM_GENES),
)
ASSOCIATION = Peer("pytradeseq", "`associationTest`", _prepare_pytradeseq_test, DENSE, scale=N_GENES / GAM_GENES)


# Plots

MATRIX_PLOT = Peer(
    "scanpy", "`rank_genes_groups_matrixplot`", bind_arguments(sc.pl.rank_genes_groups_matrixplot, dendrogram=False)
)
VIOLIN = Peer("scanpy", "`violin`", bind_arguments(sc.pl.violin, "RALIGN", "batch", stripplot=False), same=False)
CELLS_ALONE = Peer("scanpy", "`embedding`", bind_arguments(sc.pl.embedding, "X_sam", color="cluster"), same=False)
