"""Choosing a normalisation by its results."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from .... import _anndata
from ...._anndata import Outputs, public_function
from ...._anndata.counts import read_counts
from ...._matrix import compress_if_sparse
from ...._numerics.sampling import sample_cells
from ...._parallel import limit_threads
from ...normalization.api.inputs import build_log_layer_source, read_groups, require_dense
from .. import storage
from ..solver.metrics import Definitions
from ..solver.procedures import Experiment, Procedure, Scaler, apply_procedure, build_grid
from ..solver.search import build_scoring_inputs, score_procedures
from . import inputs
from .record import build_params, collect_notes, list_failures, rank_procedures

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def scone(
    adata: AnnData,
    qc_keys: str | Sequence[str] | None = "auto",
    bio_key: str | None = None,
    batch_key: str | None = None,
    negative_controls: Any = None,
    positive_controls: Any = None,
    *,
    scoring_controls: Any = None,
    scalings: str | Iterable[Scaler] | Mapping[str, Scaler] = inputs.DEFAULT_SCALINGS,
    n_ruv: int = 5,
    n_qc_pcs: int = 5,
    adjust_batch: bool = True,
    adjust_bio: bool = False,
    allow_confounded: bool = False,
    combat: bool = False,
    weights: Mapping[str, float] | None = None,
    definitions: Literal["scone", "slides"] = "scone",
    n_pcs: int = 3,
    n_clusters: int | Iterable[int] = range(2, 11),
    max_cells: int = 1000,
    layer: str | None = None,
    units: _anndata.Units = "auto",
    key_added: str | None = None,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Try a grid of normalisation procedures, score them, and store the best.

    A procedure scales the counts, takes ``log1p``, and regresses out factors of unwanted variation and batch.
    Every annotation is optional: those given decide which procedures and metrics exist. A procedure that fails is
    recorded with its reason, and the rest are ranked. One whose regression is confounded with the groups of
    ``bio_key``, or else with the clusters of the data, is marked ``confounded`` and ranked last.

    Parameters
    ----------
    adata
        Counts, with poor cells and rarely detected genes already removed.
    qc_keys
        ``obs`` columns of QC metrics. ``"auto"`` takes those of Scanpy, Seurat, scater and Picard that are present
        and complete; ``None`` takes none.
    bio_key, batch_key
        ``obs`` columns of known biological groups, which may have missing values, and of batches.
    negative_controls
        Genes without biological variation: names, a mask, or a Boolean ``var`` column. A random half is used to
        fit RUVg, and the other half to score.
    positive_controls
        Genes with biological variation.
    scoring_controls
        Negative controls to score with, instead of that half. They are never used for fitting.
    scalings
        Any of ``"none"``, ``"total"``, ``"upper_quartile"``, ``"tmm"``, ``"deseq"``, ``"full_quantile"``, ``"loess"``,
        and your own functions; a mapping also names them. A function gets a dense copy of the counts, cells × genes,
        and returns normalised counts of that shape, or one size factor for each cell.
    n_ruv, n_qc_pcs
        Try removing up to this many RUVg factors, or QC principal components.
    adjust_batch
        Also try removing the batches.
    adjust_bio
        Also try keeping the groups of ``bio_key`` in the regression. This favours their separation, and so inflates
        later tests between them.
    allow_confounded
        Rank by score alone, as R does, with no test for confounding, and try removing batches even where they nest
        within the biological groups.
    combat
        Also try removing the batches with ComBat.
    weights
        Weights of metrics by name, such as ``{"BIO_SIL": 2, "PAM_SIL": 0}``; the others have weight 1.
    definitions
        ``"scone"`` follows the R package: R², the variance of the RLE's interquartile ranges, and the mean rank.
        ``"slides"`` follows its first presentation: squared Spearman correlation, the mean range, and the mean score.
    n_pcs
        Number of expression components, and of control-gene factors, that the metrics use.
    n_clusters
        Numbers of clusters that ``PAM_SIL`` tries.
    max_cells
        Score on a sample of at most this many cells. Procedures are always fitted on all cells.
    layer, units
        The matrix to read, and what it holds. By default the counts are looked for.
    key_added
        Replaces ``'scone'`` in all keys.
    rng
        Seed or generator, for splitting the controls and sampling the cells.

    Returns
    -------
    ``None``, or the copy, with

    ``layers['scone']``
        The best procedure's natural logarithms, float32. They are dense and may be negative if it regresses.
    ``uns['scone']['scores']``
        One row for each procedure, best first: its metrics, its ``score``, its steps, and whether it is ``confounded``.
    ``uns['scone']['failed']``, ``uns['scone']['procedure']``, ``uns['scone']['notes']``, ``uns['scone']['params']``
        The ``reason`` for each failure, the procedure in the layer, remarks on the run, and its settings.
    ``obs['scone_scored']``, ``var['scone_control']``
        The scored cells; and each control gene's role: ``'fitting'``, ``'scoring'`` or ``'positive'``.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.batches(120, 200)
    >>> sam.pp.scone(adata, qc_keys="auto", bio_key="bio", batch_key="batch", scalings=["total", "tmm"])
    >>> len(adata.uns["scone"]["scores"])
    24
    """
    out, key = Outputs(adata, "scone", key_added, copy=copy), key_added or storage.SCONE
    _anndata.check_option("definitions", definitions, get_args(Definitions))
    for name, value, minimum in (("n_ruv", n_ruv, 0), ("n_qc_pcs", n_qc_pcs, 0), ("n_pcs", n_pcs, 1)):
        _anndata.check_min_integer(name, value, minimum)
    _anndata.check_min_integer("max_cells", max_cells, 10)
    if adjust_bio and bio_key is None:
        raise ValueError("adjust_bio=True needs the biological groups. Name their column with bio_key=...")
    if combat and batch_key is None:
        raise ValueError("combat=True needs the batches. Name their column with batch_key=...")
    generator = _anndata.create_generator(rng)
    scalers, cluster_counts = inputs.parse_scalings(adata, scalings), inputs.parse_cluster_counts(n_clusters)
    groups, (qc, qc_pcs) = read_groups(adata, bio_key, batch_key), inputs.read_qc_components(adata, qc_keys)
    models, notes = inputs.list_models(groups, adjust_batch, adjust_bio, allow_confounded, combat)
    if isinstance(qc_keys, str) and qc_keys == "auto" and len(qc.columns):
        notes.append(f"QC metrics: {', '.join(qc.columns)}.")
        try:
            require_dense(adata, "An adjusted layer")
        except ValueError:
            n_qc_pcs = 0
            notes.append("They are scored but not regressed out, since a dense layer would not fit in memory.")
    with limit_threads(n_jobs):
        expression = read_counts(adata, layer, units)
        source = build_log_layer_source(expression, key)
        roles = inputs.assign_control_roles(
            adata, expression, negative_controls, scoring_controls, positive_controls, n_ruv, generator
        )
        fitting, scoring, positive = (np.flatnonzero(roles == role) for role in storage.ROLES)
        experiment = Experiment(
            compress_if_sparse(expression.matrix, expression.scan.n_nonzero), groups, qc_pcs, fitting
        )
        procedures = build_grid(scalers, min(n_ruv, len(fitting)), min(n_qc_pcs, qc_pcs.shape[1]), models)
        cells = sample_cells([groups.bio, groups.batch], expression.library_sizes > 0, max_cells, generator)
        inputs.check_size(adata, procedures, len(cells))
        scoring_inputs = build_scoring_inputs(
            experiment,
            cells,
            qc.to_numpy(),
            {"EXP_UV_COR": scoring, "EXP_WV_COR": positive},
            n_pcs=n_pcs,
            n_clusters=cluster_counts,
            definitions=definitions,
        )
        metric_weights = inputs.parse_weights(weights, scoring_inputs)
        outcomes = score_procedures(
            experiment, procedures, scalers, cells, scoring_inputs, check_confounding=not allow_confounded
        )
        scores = rank_procedures(outcomes, metric_weights, definitions, check_confounding=not allow_confounded)
        best = Procedure.from_name(scores.index[0])
        out.layers[key] = apply_procedure(experiment, best, scalers[best.scaling], sparse=expression.matrix.is_sparse)

    notes += collect_notes(outcomes, scores)
    if len(cells) < adata.n_obs:
        notes.append(
            f"Scored on {len(cells):,} of {adata.n_obs:,} cells, marked in adata.obs[{storage.get_scored_key(key)!r}]."
        )
    for note in notes:
        _anndata.logger.warning("%s", note)
    if len(failed := list_failures(outcomes)):
        _anndata.warn_user(
            f"{len(failed)} of {len(outcomes)} procedures failed; adata.uns[{key!r}]['failed'] says why."
        )
    annotations = {"qc_keys": np.array(qc.columns, object), "bio_key": bio_key, "batch_key": batch_key}
    out.uns[key] = {
        "scores": scores,
        "failed": failed,
        "procedure": best.name,
        "notes": "\n".join(notes),
        "params": build_params(annotations, scalers, scoring_inputs, metric_weights, len(cells)),
    }
    out.obs[storage.get_scored_key(key)] = np.isin(np.arange(adata.n_obs), cells)
    if roles.notna().any():
        out.var[storage.get_control_key(key)] = roles
    out.sources["layers", key] = source
    return out.write(expression.source)
