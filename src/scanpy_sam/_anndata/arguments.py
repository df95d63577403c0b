"""Arguments of public functions: Scanpy's accessors, pandas objects, and the record of a call."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import scipy.sparse as sp

from .checksums import compute_checksum
from .validation import format_first_values

if TYPE_CHECKING:
    from anndata import AnnData

#: Scanpy 1.13's name of an argument, and ours for each slot that it may refer to.
_ALIASES = {
    "use": {"layers": "layer", "obsm": "use_rep", "obsp": "neighbors_key"},
    "mask": {"var": "mask_var"},
    "batch": {"obs": "batch_key"},
}
#: The slot that each argument refers to, where only one will do.
_ARGUMENT_SLOTS = {
    **dict.fromkeys(["layer", "dispersion_layer", "weights_layer"], "layers"),
    **dict.fromkeys(["use_rep", "basis"], "obsm"),
    **dict.fromkeys(["groupby", "batch_key", "bio_key", "sample_key", "condition_key", "time_key"], "obs"),
    "mask_var": "var",
}
#: These change no result.
_UNRECORDED = {"copy", "n_jobs"}
_MAX_RECORDED_LENGTH = 2000


def _parse_reference(adata: AnnData, value: Any, *, is_alias: bool) -> tuple[str, str | None] | None:
    """The slot and key of an accessor such as ``A.obs["donor"]`` or ``"obs.donor"``; ``None`` for other values."""
    if isinstance(value, str):
        slot, _, key = value.partition(".")
        if is_alias and value == "X":
            return "layers", None
        if slot not in {"obs", "var", "obsm", "obsp", "layers"} or not key or value in getattr(adata, slot):
            return None
        return (slot, key) if is_alias or key in getattr(adata, slot) else None
    if not type(value).__module__.startswith("anndata.acc") and not hasattr(value, "acc"):
        return None
    accessor, index = getattr(value, "acc", value), getattr(value, "idx", None)
    suffix = {"MetaAcc": "", "MultiAcc": "m", "GraphAcc": "p"}.get(type(accessor).__name__)
    if suffix == "" and isinstance(index, str):
        return accessor.dim, index
    if suffix and index is None:
        return accessor.dim + suffix, accessor.k
    if type(accessor).__name__ == "LayerAcc" and (index is None or str(index) == str((slice(None),) * 2)):
        return "layers", accessor.k
    raise ValueError(f"The accessor {value!r} is not supported. Name a whole column, embedding, graph or layer.")


def _resolve_reference(adata: AnnData, name: str, value: Any, *, is_alias: bool = False) -> Any:
    if isinstance(value, list | tuple) and 0 < len(value) < 100:
        items = [_resolve_reference(adata, name, item, is_alias=is_alias) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if isinstance(value, pd.Series | pd.DataFrame) or not (
        reference := _parse_reference(adata, value, is_alias=is_alias)
    ):
        return value
    if (expected := _ARGUMENT_SLOTS.get(name, reference[0])) != reference[0]:
        raise ValueError(f"{name} must refer to adata.{expected}; got {value!r}.")
    return reference[1]


def rename_aliases(adata: AnnData, options: dict[str, Any], parameters: Collection[str]) -> None:
    """Replace ``use``, ``mask`` and ``batch`` in ``options`` with the ``parameters`` that they stand for."""
    for alias, names in _ALIASES.items():
        targets = {slot: name for slot, name in names.items() if name in parameters}
        if alias not in options or not targets or (value := options.pop(alias)) is None:
            continue
        reference = None if isinstance(value, pd.Series) else _parse_reference(adata, value, is_alias=True)
        if reference:
            slot = reference[0]
        else:  # a plain key
            slots = [slot for slot in targets if isinstance(value, str) and value in getattr(adata, slot)]
            slot = next(iter(slots or targets))
        if slot not in targets:
            allowed = " or ".join(f"adata.{slot}" for slot in targets)
            raise ValueError(f"{alias}={value!r} refers to adata.{slot}, and this function reads {allowed}.")
        if options.get(targets[slot]) is not None:
            raise ValueError(f"{alias} and {targets[slot]} are two names of one argument. Pass only one.")
        options[targets[slot]] = _resolve_reference(adata, targets[slot], value, is_alias=True)


def align_to_axis(adata: AnnData, value: Any, axis: Literal["obs", "var"], argument: str) -> Any:
    """A Series or DataFrame in the order of the cells or genes, by its index. Other values are returned unchanged.

    A default ``RangeIndex`` holds positions, not names.
    """
    names = getattr(adata, f"{axis}_names")
    if not isinstance(value, pd.Series | pd.DataFrame) or value.index.equals(names):
        return value
    labels = value.index.astype(str)
    if pd.api.types.is_integer_dtype(value.index) and not names.isin(labels).all():
        labels, names = value.index, pd.RangeIndex(len(names))
        labels = labels if len(labels) == len(names) else labels[:0]
    if (missing := ~names.isin(labels)).any():
        raise ValueError(
            f"The index of {argument} lacks {missing.sum():,} of adata.{axis}_names: "
            f"{format_first_values(getattr(adata, f'{axis}_names')[missing], 5)}. "
            "It is aligned by name; to align by position, pass `.to_numpy()`."
        )
    used = np.flatnonzero(labels.isin(names))
    if labels[used].has_duplicates:
        raise ValueError(f"The index of {argument} has duplicate names, so it cannot be aligned with adata.{axis}.")
    return value.iloc[used[labels[used].get_indexer(names)]].set_axis(getattr(adata, f"{axis}_names"))


def normalize_argument(adata: AnnData, name: str, value: Any) -> Any:
    """Turn accessors into keys, and put a pandas object that is indexed by all cells, or all genes, in their order."""
    if not isinstance(value, pd.Series | pd.DataFrame):
        return value if name == "key_added" else _resolve_reference(adata, name, value)
    if pd.api.types.is_integer_dtype(value.index) or value.index.equals(adata.var_names):
        return value
    # A longer table of genes is a ranking or a gene list, as is a column of text: those keep their rows.
    is_numeric = value.ndim == 2 or pd.api.types.is_numeric_dtype(value)
    if is_numeric and len(value) == adata.n_vars and adata.var_names.isin(value.index).all():
        return align_to_axis(adata, value, "var", name)
    is_cell = adata.obs_names.isin(value.index)
    is_foreign = is_numeric and not adata.var_names.isin(value.index).any()
    if not (is_cell.all() or (len(value) == adata.n_obs and (is_cell.any() or is_foreign))):
        return value
    value = align_to_axis(adata, value, "obs", name)
    is_pairwise = value.ndim == 2 and value.shape[1] >= adata.n_obs and adata.obs_names.isin(value.columns).all()
    return align_to_axis(adata, value.T, "obs", name).T if is_pairwise else value


def _to_json(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _to_json(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple | range):
        return [_to_json(item) for item in value]
    if isinstance(value, np.ndarray | pd.Series | pd.Index | pd.Categorical | pd.DataFrame) or sp.issparse(value):
        if not sp.issparse(value) and value.size <= _MAX_RECORDED_LENGTH:
            return _to_json(np.asarray(value).tolist())
        return f"<array of shape {value.shape}, digest {compute_checksum('uns', value).digest}>"
    if hasattr(value, "get_params") and not isinstance(value, type):  # a scikit-learn estimator
        return {type(value).__name__: _to_json(value.get_params(deep=False))}
    if hasattr(value, "__fspath__"):
        return str(value)
    shape = f" of shape {value.shape}" if hasattr(value, "obs_names") else ""
    return f"<{getattr(value, '__qualname__', type(value).__name__)}{shape}>"


def serialize_arguments(arguments: Mapping[str, Any]) -> str:
    """The arguments as a JSON object. A long value is replaced by its digest."""
    values = {name: _to_json(value) for name, value in arguments.items() if name not in _UNRECORDED}
    for name, value in values.items():
        if len(text := json.dumps(value)) > _MAX_RECORDED_LENGTH:
            digest = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
            values[name] = f"<{len(value):,} items, digest {digest}>"
    return json.dumps(values)


def serialize_seed(rng: Any) -> str:
    """The seed, or the state of a generator, as JSON."""
    if isinstance(rng, np.random.Generator):
        return json.dumps(_to_json(rng.bit_generator.state))
    return json.dumps(_to_json(rng.state if isinstance(rng, np.random.SeedSequence) else rng))
