"""Reading the options of ``pp.scone``."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import pandas as pd

from .... import _anndata
from ...._matrix import compute_gene_moments
from ...._numerics.regression import Groups
from ...._numerics.standardized_pca import compute_standardized_pca
from ...._parallel import get_thread_count
from ...normalization.api.inputs import MAX_CONFOUNDING, require_dense
from ...normalization.solver import BatchModel, Method
from ...qc.columns import find_qc_keys, read_qc
from .. import storage
from ..solver.metrics import SIGNS, ScoringInputs
from ..solver.procedures import Procedure, Scaler

if TYPE_CHECKING:
    from anndata import AnnData

DEFAULT_SCALINGS = ("total", "upper_quartile", "tmm", "deseq", "full_quantile")
_BUILT_IN = [method for method in get_args(Method) if method != "housekeeping"]


def parse_scalings(adata: AnnData, scalings: Any) -> dict[str, Scaler]:
    """Return each scaling by name."""
    if isinstance(scalings, Mapping):
        pairs = list(scalings.items())
    else:
        listed = list(scalings) if isinstance(scalings, Iterable) and not isinstance(scalings, str) else [scalings]
        pairs = [(getattr(item, "__name__", "function") if callable(item) else item, item) for item in listed]
    if not pairs:
        raise ValueError(
            f"scalings is empty. Choose from {_anndata.format_first_values(_BUILT_IN)}, or pass a function."
        )
    named: dict[str, Scaler] = {}
    for name, scaler in pairs:
        if callable(scaler):
            require_dense(adata, f"The input of the function {name!r}", 16)
        else:
            _anndata.check_option("Each of scalings, unless it is a function,", scaler, _BUILT_IN)
            if scaler == "loess":
                require_dense(adata, "The result of loess", 8)
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise ValueError(f"The name of a scaling must be one line of text; got {name!r}.")
        if named.setdefault(name.strip(), scaler) != scaler:
            raise ValueError(f"Two scalings are called {name!r}. Name them in a mapping: scalings={{'a': f, 'b': g}}.")
    return named


def get_stored_scaler(adata: AnnData, params: Mapping[str, Any], name: str, function: Any) -> Scaler:
    """The scaling that ``name`` meant in a stored run."""
    method = dict(zip(params["scalings"], params["methods"], strict=True)).get(name, name)
    if function is None and method == "function":
        raise ValueError(f"The scaling {name!r} was a function, which is not stored. Pass it again as function=...")
    if function is not None and (method in _BUILT_IN or not callable(function)):
        raise ValueError(f"function must be callable, and stand for a scaling of your own; the scaling is {name!r}.")
    return parse_scalings(adata, {name: function or method})[name]


def parse_cluster_counts(n_clusters: Any) -> list[int]:
    """The numbers of clusters to try."""
    counts = list(n_clusters) if isinstance(n_clusters, Iterable) else [n_clusters]
    for count in counts or [n_clusters]:
        _anndata.check_min_integer("Each of n_clusters", count, 2)
    return [int(count) for count in counts]


def read_qc_components(adata: AnnData, qc_keys: str | Sequence[str] | None) -> tuple[pd.DataFrame, np.ndarray]:
    """Read the QC metrics and all their principal components; there may be none."""
    if isinstance(qc_keys, str) and qc_keys == "auto":
        table = read_qc(adata, keys, allow_missing=True) if (keys := find_qc_keys(adata)) else pd.DataFrame()
        qc_keys = list(table.dropna(axis=1).columns)
    if qc_keys is None or not len(qc_keys):
        return pd.DataFrame(np.empty((adata.n_obs, 0))), np.empty((adata.n_obs, 0))
    qc_table = read_qc(adata, qc_keys)
    return qc_table, compute_standardized_pca(qc_table.to_numpy()).scores


def assign_control_roles(
    adata: AnnData,
    expression: _anndata.Expression,
    negative: Any,
    scoring: Any,
    positive: Any,
    n_ruv: int,
    rng: np.random.Generator,
) -> pd.Categorical:
    """Each gene's one role, if it has any. Constant genes have none."""
    arguments = {"negative_controls": negative, "scoring_controls": scoring, "positive_controls": positive}
    sets = dict.fromkeys(arguments, np.empty(0, np.int64))
    if any(selection is not None for selection in arguments.values()):
        varying = np.flatnonzero(compute_gene_moments(expression.matrix).squares[0])
    for name, selection in arguments.items():
        if selection is not None:
            sets[name] = np.intersect1d(_anndata.select_genes(adata, selection, name, allow_unknown=True), varying)
            if not len(sets[name]):
                raise ValueError(f"None of the genes in {name} varies between cells. Choose genes that are expressed.")
    to_fit, to_score, positive_genes = sets.values()
    if len(overlap := np.intersect1d(np.union1d(to_fit, to_score), positive_genes)):
        raise ValueError(
            f"{len(overlap)} genes are both negative and positive controls: "
            f"{_anndata.format_first_values(adata.var_names[overlap])}. Take them out of one list."
        )
    if scoring is None:
        to_score = rng.permutation(to_fit)[: len(to_fit) // 2] if n_ruv else to_fit
    elif n_ruv and len(to_fit) and np.isin(to_fit, to_score).all():
        raise ValueError(
            "Every one of negative_controls is also in scoring_controls, which would favour RUV. "
            "Leave scoring_controls out, and the negative controls are split in two."
        )
    codes = np.full(adata.n_vars, -1)
    for code, genes in enumerate((to_fit, to_score, positive_genes)):
        codes[genes] = code
    return pd.Categorical.from_codes(codes, pd.Index(storage.ROLES, dtype=object))


def parse_weights(user_weights: Mapping[str, float] | None, scoring_inputs: ScoringInputs) -> dict[str, float]:
    """Return the weight of each metric that ``scoring_inputs`` makes available."""
    available = {"PAM_SIL", "RLE_MED", "RLE_IQR", *scoring_inputs.labels, *scoring_inputs.factors}
    metric_weights = {name: 1.0 for name in SIGNS if name in available}
    if user_weights is not None and not isinstance(user_weights, Mapping | pd.Series):
        raise ValueError(f"weights must map metrics to numbers, such as {{'BIO_SIL': 2}}; got {user_weights!r}.")
    for metric, weight in ({} if user_weights is None else user_weights).items():
        name = str(metric).strip().upper()
        _anndata.check_option("Each key of weights", name, SIGNS)
        _anndata.check_range(f"weights[{metric!r}]", weight, 0, 1e12)
        if name in metric_weights:
            metric_weights[name] = float(weight)
        elif weight:
            raise ValueError(
                f"weights names {name}, but the annotations give only {_anndata.format_first_values(metric_weights)}. "
                "Pass its annotation, or leave it out of weights."
            )
    if not any(metric_weights.values()):
        raise ValueError(f"weights must leave one of {_anndata.format_first_values(metric_weights)} above zero.")
    return metric_weights


def list_models(
    groups: Groups, adjust_batch: bool, adjust_bio: bool, allow_confounded: bool, combat: bool
) -> tuple[list[tuple[bool, BatchModel]], list[str]]:
    """Return the (bio, batch) model variants, and a note if confounded ones are excluded."""
    removals: list[BatchModel] = []
    if groups.batch is not None:
        removals += ["batch"] if adjust_batch else []
        removals += ["combat"] if combat else []
    is_confounded = not allow_confounded and groups.compute_confounding() > MAX_CONFOUNDING
    variants: list[tuple[bool, BatchModel]] = [(False, "no_batch")]
    if not is_confounded:
        variants += [(False, removal) for removal in removals]
    if adjust_bio and groups.bio is not None:
        variants.append((True, "no_batch"))
        variants += [(True, removal) for removal in removals if groups.build_batch_columns().shape[1]]
    note = (
        "The batches largely coincide with the biological groups, so removing them alone would erase the biology, "
        "and was not tried." + ("" if adjust_bio else " adjust_bio=True tries removing them within the groups.")
    )
    return variants, [note] if is_confounded and removals else []


def check_size(adata: AnnData, procedures: list[Procedure], n_scored: int) -> None:
    if n_scored < 3:
        raise ValueError(f"Scoring needs at least 3 cells with counts, and there are {n_scored}.")
    if any(procedure.adjusts for procedure in procedures):
        require_dense(adata, "An adjusted layer")
    per_thread = 8 * n_scored * (4 * n_scored + 3 * 1024)
    n_bytes = 24 * n_scored * adata.n_vars + get_thread_count() * per_thread
    _anndata.require_memory(n_bytes, f"Scoring {n_scored:,} cells", "Lower max_cells or n_jobs.")
