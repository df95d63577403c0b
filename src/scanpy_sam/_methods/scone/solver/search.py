"""Scoring a grid of procedures, one scaled matrix at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np

from ...._matrix import Matrix, Transform, load_dense
from ...._numerics.svd import compute_pca
from ...._parallel import imap_parallel, show_progress
from .confounding import find_confounded_procedures
from .metrics import Definitions, ScoredSample, ScoringInputs, compute_metrics
from .procedures import Experiment, Models, Procedure, Scaler


@dataclass(frozen=True)
class Outcome:
    """A procedure's metrics, or why it has none; its scaling's note; and whether it is confounded."""

    procedure: Procedure
    metrics: dict[str, float] | None = None
    reason: str = ""
    note: str = ""
    confounded: bool = False


def build_scoring_inputs(
    experiment: Experiment,
    cells: np.ndarray,
    qc: np.ndarray,
    controls: Mapping[str, np.ndarray],
    *,
    n_pcs: int,
    n_clusters: Sequence[int],
    definitions: Definitions,
) -> ScoringInputs:
    """Collect what the metrics compare with. ``controls`` maps metrics to gene indices. Constant inputs are dropped."""
    label_codes = {"BIO_SIL": experiment.groups.bio, "BATCH_SIL": experiment.groups.batch}
    labels = {name: codes[cells] for name, codes in label_codes.items() if codes is not None}
    factors = {"EXP_QC_COR": (experiment.qc_pcs if definitions == "scone" else qc)[cells]}
    raw = experiment.counts.with_transform(Transform(log=True))
    for name, genes in controls.items():
        if len(genes):
            svd = compute_pca(load_dense(raw, cells, genes), n_pcs, scale=True)
            factors[name] = svd.u[:, svd.s > 1e-6 * svd.s[0]]
    return ScoringInputs(
        {name: codes for name, codes in labels.items() if len(np.unique(codes[codes >= 0])) > 1},
        {name: values for name, values in factors.items() if np.ptp(values, axis=0).any()},
        n_pcs,
        sorted({min(k, len(cells) - 1) for k in n_clusters}),
        definitions,
    )


def score_procedures(
    experiment: Experiment,
    procedures: Sequence[Procedure],
    scalers: Mapping[str, Scaler],
    cells: np.ndarray,
    scoring_inputs: ScoringInputs,
    *,
    check_confounding: bool,
) -> list[Outcome]:
    """Fit each procedure on all cells, score it on ``cells`` and, optionally test it for confounding.

    Procedures of one scaling must be adjacent.
    """
    outcomes = (
        outcome
        for name, group in groupby(procedures, lambda procedure: procedure.scaling)
        for outcome in _score_scaling(experiment, list(group), scalers[name], cells, scoring_inputs, check_confounding)
    )
    return list(show_progress(outcomes, "Scoring procedures", total=len(procedures)))


def _format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _score_scaling(
    experiment: Experiment,
    procedures: list[Procedure],
    scaler: Scaler,
    cells: np.ndarray,
    scoring_inputs: ScoringInputs,
    check_confounding: bool,
) -> Iterator[Outcome]:
    try:
        scaled = experiment.scale_counts(scaler)
        logs = scaled.logs
        if len(cells) == logs.shape[0]:  # the sample is dense anyway, so the three passes need one transform
            logs = Matrix.from_array(load_dense(logs))
        models = Models(experiment, logs, procedures)
        sample, genes = _load_variable_genes(logs, cells)
        bio, build_terms = scoring_inputs.labels.get("BIO_SIL"), partial(models.build_terms, cells)
        confounded_procedures = (
            find_confounded_procedures(sample, bio, procedures, build_terms) if check_confounding else set()
        )
    except Exception as error:  # the user's function may raise anything
        yield from (Outcome(procedure, reason=_format_error(error)) for procedure in procedures)
        return
    scored_sample = ScoredSample.from_values(sample)
    del sample

    def score_procedure(procedure: Procedure) -> Outcome:
        outcome = Outcome(procedure, note=scaled.note, confounded=procedure in confounded_procedures)
        try:
            metrics = compute_metrics(
                scored_sample, models.fit(procedure).select_submatrix(cells, genes), scoring_inputs
            )
        except (ValueError, RuntimeError) as error:
            return replace(outcome, reason=_format_error(error))
        return replace(outcome, metrics=metrics)

    yield from imap_parallel(score_procedure, procedures)


def _load_variable_genes(logs: Matrix, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sample without its constant genes, which would come out of a regression as pure unwanted variation."""
    sample = load_dense(logs, cells)
    genes = np.flatnonzero(np.ptp(sample, axis=0) > 0)
    if not len(genes):
        raise ValueError("No gene varies between cells after this scaling.")
    return sample if len(genes) == sample.shape[1] else sample.take(genes, axis=1), genes
