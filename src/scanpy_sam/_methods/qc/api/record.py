"""The record that ``pp.filter_cells_qc`` stores."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from .... import _anndata
from ..solver.failures import Metric, QcFailures
from ..solver.populations import Populations

_TEXT_COLUMNS = ("reason", "population", "measure", "batch", "kind", "source")


def label_populations(populations: Populations, var_names: pd.Index) -> _anndata.Labels:
    """Name each population by its number and its top markers."""
    names = [f"{i + 1}: {', '.join(map(str, var_names[genes]))}" for i, genes in enumerate(populations.marker_genes)]
    return _anndata.Labels("population", populations.codes, ["all", "ambient", *names])


def list_reasons(failures: QcFailures, obs_names: pd.Index) -> pd.Series:
    """Return each cell's reasons, empty if it passes."""
    reasons = np.full(len(obs_names), "", object)
    for reason, is_failed in failures.masks.items():
        reasons[is_failed] += np.where(reasons[is_failed] == "", reason, f"; {reason}").astype(object)
    return pd.Series(reasons, obs_names.rename(None), name="reason")


def summarize_failures(failures: QcFailures) -> str:
    """Return the number of cells that fail for each reason, as text."""
    return ", ".join(f"{reason} ({mask.sum():,})" for reason, mask in failures.masks.items() if mask.any())


def _build_threshold_table(
    failures: QcFailures, batches: _anndata.Labels, populations: _anndata.Labels
) -> pd.DataFrame:
    strata, cell_strata = np.unique(batches.codes * len(populations.names) + populations.codes, return_inverse=True)
    batch, population = np.divmod(strata, len(populations.names))
    tables = [
        pd.DataFrame(
            {
                "measure": name,
                "batch": np.array(batches.names, object)[batch],
                "population": np.array(populations.names, object)[population],
                "low": bounds[batch, population, 0],
                "high": bounds[batch, population, 1],
                "n_cells": np.bincount(cell_strata),
                "n_failed": np.bincount(
                    cell_strata[failures.masks[f"low {name}"] | failures.masks[f"high {name}"]], minlength=len(strata)
                ),
            }
        )
        for name, bounds in failures.thresholds.items()
    ]
    return pd.concat(tables, ignore_index=True)


def build_tables(
    failures: QcFailures,
    metrics: Mapping[str, Metric],
    reasons: pd.Series,
    batches: _anndata.Labels,
    populations: _anndata.Labels,
) -> dict[str, pd.DataFrame]:
    """Return the tables of one run: ``dropped``, ``limits`` and ``metrics``."""
    dropped = reasons.to_frame().assign(population=np.array(populations.names, object)[populations.codes])
    rows = [(name, metric.kind, metric.source) for name, metric in metrics.items()]
    return {
        "dropped": dropped[~failures.keep],
        "limits": _build_threshold_table(failures, batches, populations),
        "metrics": pd.DataFrame(rows, columns=["measure", "kind", "source"]),
    }


def append_run(earlier: Mapping[str, Any], tables: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Return ``tables`` below those of the ``earlier`` record, with a column ``run`` that counts the calls from 1."""
    earlier = {
        name: table if "run" in table else table.assign(run=1)
        for name in tables
        if isinstance(table := earlier.get(name), pd.DataFrame)
    }
    run = 1 + max((int(table["run"].max()) for table in earlier.values() if len(table)), default=0)
    combined = {}
    for name, table in tables.items():
        parts = [part for part in (earlier.get(name), table.assign(run=run)) if part is not None and len(part)]
        rows = pd.concat(parts or [table.assign(run=run)], ignore_index=name != "dropped")
        text_keys = rows.columns.intersection(_TEXT_COLUMNS)
        combined[name] = rows.assign(**{key: rows[key].astype(object).astype("category") for key in text_keys})
    return combined
