"""The record that ``pp.scone`` stores."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from ..solver.metrics import Definitions, ScoringInputs, compute_overall_scores
from ..solver.procedures import Scaler
from ..solver.search import Outcome


def _build_index(outcomes: list[Outcome]) -> pd.Index:
    return pd.Index([outcome.procedure.name for outcome in outcomes], dtype=object, name="procedure")


def rank_procedures(
    outcomes: list[Outcome], weights: dict[str, float], definitions: Definitions, *, check_confounding: bool
) -> pd.DataFrame:
    """The scores, best first; confounded procedures last. Ties go to the procedure with fewer terms."""
    scored = [outcome for outcome in outcomes if outcome.metrics is not None]
    if not scored:
        first = outcomes[0]
        raise ValueError(f"Every procedure failed. The first, {first.procedure.name!r}, gave {first.reason}")
    metrics = pd.DataFrame([outcome.metrics for outcome in scored], index=_build_index(scored))[list(weights)]
    score = compute_overall_scores(
        metrics.to_numpy(), list(weights), np.array(list(weights.values())), definitions
    ).round(10)
    steps = pd.DataFrame(
        [asdict(outcome.procedure) | {"confounded": outcome.confounded} for outcome in scored], metrics.index
    )
    order = np.lexsort((steps["k"], steps["batch"] != "no_batch", steps["bio"], -score, steps["confounded"]))
    steps = steps if check_confounding else steps.drop(columns="confounded")
    steps = steps.assign(**{name: _to_categorical(steps[name]) for name in ("scaling", "factors", "batch")})
    return pd.concat([metrics.assign(score=score), steps], axis=1).iloc[order]


def list_failures(outcomes: list[Outcome]) -> pd.DataFrame:
    """The reason for each procedure that has no metrics."""
    failed = [outcome for outcome in outcomes if outcome.metrics is None]
    return pd.DataFrame({"reason": _to_categorical([outcome.reason for outcome in failed])}, index=_build_index(failed))


def collect_notes(outcomes: list[Outcome], scores: pd.DataFrame) -> list[str]:
    """Return the scalings' notes, and the reason if the highest score is not ranked first."""
    notes = list(dict.fromkeys(f"{outcome.procedure.scaling}: {outcome.note}" for outcome in outcomes if outcome.note))
    if scores["score"].iloc[0] < scores["score"].max():
        notes.append(
            f"{scores['score'].idxmax()!r} has the highest score, but what it removes goes with the biology. "
            f"The {scores['confounded'].sum()} such procedures are marked 'confounded' and ranked last."
        )
    return notes


def build_params(
    annotations: dict[str, Any],
    scalers: dict[str, Scaler],
    scoring_inputs: ScoringInputs,
    weights: dict[str, float],
    n_cells: int,
) -> dict[str, Any]:
    """The settings of a run, without the annotations that were not given."""
    return {name: value for name, value in annotations.items() if value is not None and np.size(value)} | {
        "scalings": list(scalers),
        "methods": [scaler if isinstance(scaler, str) else "function" for scaler in scalers.values()],
        "definitions": scoring_inputs.definitions,
        "weights": weights,
        "n_pcs": scoring_inputs.n_pcs,
        "n_clusters": list(scoring_inputs.n_clusters),
        "n_scored_cells": n_cells,
    }


def _to_categorical(texts: pd.Series | list[str]) -> pd.Categorical:
    # Plain objects: some AnnData releases refuse to write pandas' own string type.
    codes, names = pd.factorize(np.array(texts, object))
    return pd.Categorical.from_codes(codes, pd.Index(names, dtype=object))
