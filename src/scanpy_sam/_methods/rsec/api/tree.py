"""The stored tree over RSEC's clusters: reading its inputs, and recording it with the statistics of its nodes."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import pandas as pd

from .... import _anndata
from ...._anndata import Source, hash_names
from ...._anndata.samples import read_normalized_values
from ...._matrix import Transform, scan_matrix
from ...._numerics.linear_model import Method
from .. import storage
from ..solver.nodes import N_SAMPLED_CELLS, Estimator, GeneTestInputs, compute_node_statistics, sample_cells
from .inputs import assign_all

if TYPE_CHECKING:
    from anndata import AnnData

    from ..solver.space import Geometry

Tree = Literal["embedding", "genes"]

_MAX_CLUSTERS = 2000


@dataclass(frozen=True)
class MergeOptions:
    """What the tree and its tests depend on. ``None`` is the default."""

    tree: Tree | None = None
    use_rep: str | None = None
    n_genes: int | None = None
    test: Method | None = None
    estimator: Estimator | None = None
    min_logfc: float | None = None
    covariates: Any = None
    layer: str | None = None
    units: _anndata.Units = "auto"
    mask_var: Any = None

    def __post_init__(self) -> None:
        for name, kind in (("tree", Tree), ("test", Method), ("estimator", Estimator)):
            _anndata.check_option(name, getattr(self, name), (*get_args(kind), None))
        _anndata.check_min_integer("n_genes", 1 if self.n_genes is None else self.n_genes, 1)
        _anndata.check_range("min_logfc", self.min_logfc or 0, 0)
        if self.min_logfc and self.estimator not in {None, "adjusted"}:
            raise ValueError(f"min_logfc applies to estimator='adjusted', not to {self.estimator!r}. Leave one out.")

    @property
    def is_default(self) -> bool:
        """Whether no option was passed."""
        return self.units == "auto" and all(getattr(self, f.name) is None for f in fields(self) if f.name != "units")

    def inherit_from(self, stored: dict[str, Any], adata: AnnData) -> MergeOptions:
        """Return the stored options if none was passed, for the genes and embeddings that ``adata`` still has."""
        if not self.is_default:
            return self
        mask, rep = stored["mask_var"], stored["use_rep"]
        mask = None if mask is None else adata.var_names.isin(mask)
        return MergeOptions(**{**stored, "mask_var": mask, "use_rep": rep if rep in adata.obsm else None})


def read_test_inputs(adata: AnnData, options: MergeOptions, inherit: Source | None) -> tuple[GeneTestInputs, Source]:
    """Check everything that the tests of genes read, and return it with its source. Call inside ``limit_threads``."""
    genes = np.flatnonzero(_anndata.read_gene_mask(adata, options.mask_var))
    covariates = _anndata.build_design(adata, options.covariates).to_numpy()
    is_voom = options.test == "voom"
    expression = _anndata.read_expression(
        adata, options.layer, options.units, need="counts" if is_voom else "log", inherit=inherit, out_of_core=True
    )
    # R's tree reads voom's counts without scaling.
    log2 = (
        expression.matrix.with_transform(Transform(log=True, factor=1 / np.log(2))) if is_voom else expression.to_log2()
    )
    inputs = GeneTestInputs(
        log2=log2,
        counts=expression.matrix if is_voom else None,
        library_sizes=expression.library_sizes,
        log_depths=_read_log_depths(expression),
        genes=genes,
        covariates=covariates if covariates.size else None,
        test=options.test or "trend",
        estimator=options.estimator or "adjusted",
        min_logfc=options.min_logfc or 0,
    )
    return inputs, expression.source


def _read_log_depths(expression: _anndata.Expression) -> np.ndarray:
    """Return each cell's log library size up to a constant; without counts, the log of its total log expression."""
    totals = expression.library_sizes
    if expression.source.units != "counts":
        count_units = read_normalized_values(expression).count_units
        if count_units is not None:
            return -np.log(np.where(count_units > 0, count_units, count_units.max()))
        if expression.source.units == "linear":
            totals = scan_matrix(expression.matrix).totals
    return np.log1p(np.maximum(totals, 0))


def fit_tree(
    adata: AnnData,
    run: storage.Run,
    clusters: _anndata.Labels,
    groupby: str | None,
    inputs: GeneTestInputs,
    geometry: Geometry | None,
    options: MergeOptions,
    *,
    allow_sampling: bool,
) -> dict[str, Any]:
    """Return the tree as it is stored. ``groupby=None`` says that ``clusters`` is the consensus of ``run``."""
    labels, n_clusters = clusters.codes, len(clusters.names)
    if n_clusters > _MAX_CLUSTERS or (n_clusters > 1 and n_clusters == np.count_nonzero(labels >= 0)):
        raise ValueError(
            f"adata.obs[{clusters.key!r}] has {n_clusters:,} clusters, too many to test. Use at most "
            f"{_MAX_CLUSTERS:,}, and fewer than there are cells; for a consensus, raise min_size or lower proportion."
        )
    if options.tree == "embedding" and geometry is None:
        _anndata.read_embedding(adata)  # raises ValueError, naming the calls that make an embedding
    _anndata.require_memory(
        150 * n_clusters * adata.n_vars, f"Testing {n_clusters:,} clusters", "Start from fewer clusters."
    )
    assigned_labels = assign_all(labels, run, geometry) if geometry and groupby is None and n_clusters else labels
    n_genes = options.n_genes or 1000 if geometry is None or options.tree == "genes" else None
    is_sampled = allow_sampling and n_clusters > 1 and n_genes is None and inputs.counts is None
    if is_sampled := is_sampled and adata.n_obs > 2 * N_SAMPLED_CELLS:
        labels, inputs = sample_cells(labels, inputs)
    statistics = compute_node_statistics(labels, assigned_labels, inputs, geometry, n_genes)
    tree, sides = statistics.tree, statistics.tree.sides
    nodes = {
        column: pd.Series(["+".join(clusters.names[leaf] for leaf in node[side]) for node in sides], dtype=object)
        for side, column in enumerate(("left", "right"))
    } | {
        "height": tree.heights,
        "share": statistics.de_fractions,
        "separation": statistics.separations,
        "pvals": statistics.pvals,
        "pvals_adj": statistics.pvals_adj,
        "connectivity": statistics.connectivities,
        "n_markers": statistics.marker_counts,
        "follows_depth": statistics.follows_depth == 1,
    }
    gene_names = None if options.mask_var is None else adata.var_names[inputs.genes]
    return {
        "options": asdict(replace(options, mask_var=None)) | {"mask_var": gene_names},
        "digest": compute_fit_digest(adata, clusters),
        "groupby": groupby,
        "sampled": is_sampled,
        "clusters": clusters.names,
        "sizes": np.bincount(assigned_labels[assigned_labels >= 0], minlength=n_clusters),
        "centres": statistics.centers.astype(np.float32),
        "linkage": tree.linkage,
        "linkage_method": "connectivity" if n_genes is None else "complete",
        "nodes": pd.DataFrame(nodes),
    }


def compute_fit_digest(adata: AnnData, clusters: _anndata.Labels) -> str:
    """Hash the partition and the genes that a tree is fitted to."""
    return storage.compute_digest(clusters.codes, hash_names(pd.Index(clusters.names)), hash_names(adata.var_names))
