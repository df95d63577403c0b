"""Writing results all at once or not at all, and finding them again."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import scipy.sparse as sp

from . import provenance
from .checksums import SLOT_AXES, Checksum, compute_checksum, hash_names, hash_values, is_in_memory
from .context import get_call
from .embedding import get_metric_column, get_unrecorded_metric
from .lazy import load_value
from .locations import is_named_as_counts
from .provenance import PROVENANCE_KEY, SlotKey, Source

if TYPE_CHECKING:
    from anndata import AnnData

#: Scanpy's standard slots, which its own functions replace without asking.
_SCANPY_KEYS = {
    "var": r"highly_variable(_.+)?|means|(dispersions|variances)(_norm)?|residual_variances",
    "obsm": r"X_pca|pca",
    "varm": r"PCs|pca",
    "obsp": r"distances|connectivities",
    "uns": r"neighbors|rank_genes_groups|hvg|log1p|pca|dendrogram_.+|.+_colors",
}
_ABSENT = object()


class Outputs:
    """The results of one call, staged until :meth:`write`.

    Make it first, since it checks ``key_added`` and ``copy``; fill ``out.obs[key]``, ``out.uns[key]`` and so on;
    then ``return out.write(source)``. Calls with the same ``step`` and ``key_added`` are reruns of each other: what
    the previous one wrote and this one does not is removed, unless the user has edited it.
    """

    def __init__(self, adata: AnnData, step: str, key_added: str | None = None, *, copy: bool = False) -> None:
        if key_added is not None and (
            not isinstance(key_added, str) or key_added.strip() in {"", ".", "..", PROVENANCE_KEY} or "/" in key_added
        ):
            raise ValueError(f"key_added must be a name without '/', other than {PROVENANCE_KEY!r}; got {key_added!r}.")
        if adata.isbacked and (copy or adata.is_view):
            raise ValueError(
                "A backed AnnData cannot be copied, nor a view of one changed. "
                "Pass the whole object with copy=False, or load it with `adata.to_memory()`."
            )
        provenance.read_provenance(adata)
        self._adata, self._copy, self._run = adata, copy, f"{step}:{key_added or ''}"
        self.obs: dict[str, Any] = {}
        self.var: dict[str, Any] = {}
        self.obsm: dict[str, Any] = {}
        self.varm: dict[str, Any] = {}
        self.obsp: dict[str, Any] = {}
        self.layers: dict[str, Any] = {}
        self.uns: dict[str, Any] = {}
        #: Sources of single outputs, by (slot, key), where they differ from the one given to :meth:`write`.
        self.sources: dict[tuple[str, str], Source] = {}
        #: A new ``X``; only ``pp.recipe_sam`` sets it.
        self.X: Any = None
        #: Layers that hold the user's own data. They are not recorded as ours, so no rerun removes them.
        self.given_layers: dict[str, Any] = {}

    def write(self, source: Source | None = None) -> AnnData | None:
        """Store everything, and return the changed copy if one was asked for. Raise if user data would be lost."""
        original, call = self._adata, get_call()
        entries, checksums = provenance.read_provenance(original), provenance.read_checksums(original)
        name = self._run.partition(":")[2]
        if name in self.uns and ("uns", name) in entries:  # many steps keep their record there
            check_key_available(original, "uns", name, provenance.get_step(self._run))
        self._stage_metrics(source)
        staged = {
            (slot, key): _to_storable(value) if slot == "uns" else _drop_index(value)
            for slot in SLOT_AXES
            for key, value in getattr(self, slot).items()
        }
        previous = [slot_key for slot_key, (run, _) in entries.items() if run == self._run]
        obsolete = [slot_key for slot_key in previous if slot_key not in staged]
        changes = {slot_key: _ABSENT for slot_key in obsolete if provenance.is_replaceable(original, *slot_key)}
        axes = _AxisHashes(original, checksums)
        conflicts: dict[str, bool] = {}
        for slot_key, value in staged.items():
            checksum = compute_checksum(slot_key[0], value)
            is_rerun = slot_key in previous
            action = self._classify_replacement(slot_key, checksum, is_rerun=is_rerun)
            if action == "conflict":
                conflicts[f"adata.{slot_key[0]}[{slot_key[1]!r}]"] = is_rerun
            elif action == "replace" or slot_key not in checksums:
                checksums[slot_key] = replace(checksum, axes=tuple(axes[axis] for axis in SLOT_AXES[slot_key[0]]))
        if conflicts:
            raise ValueError(_describe_conflicts(conflicts))
        entries = {slot_key: entry for slot_key, entry in entries.items() if slot_key not in previous}
        entries |= {slot_key: (self._run, self.sources.get(slot_key, source)) for slot_key in staged}
        for slot, key in entries:  # format 1 has no checksums, so its columns are protected from this call on
            if slot in {"obs", "var"} and (slot, key) not in checksums and key in getattr(original, slot):
                checksum = compute_checksum(slot, getattr(original, slot)[key])
                checksums[slot, key] = replace(checksum, axes=(axes[slot],))
        changes |= staged
        changes |= {("layers", key): value for key, value in self.given_layers.items()}
        changes["uns", PROVENANCE_KEY] = provenance.serialize_provenance(original, entries, checksums, call)
        adata = original.copy() if self._copy else original
        if adata.is_view:
            adata.uns = dict(adata.uns)  # makes the view an object of its own, and leaves its parent alone
        before = {(slot, key): getattr(adata, slot).get(key, _ABSENT) for slot, key in changes}
        try:
            _assign_slots(adata, changes)
            if self.X is not None:
                adata.X = self.X
        except BaseException:
            _assign_slots(adata, {slot_key: _drop_index(value) for slot_key, value in before.items()})
            raise
        return adata if self._copy else None

    def _stage_metrics(self, source: Source | None) -> None:
        """``ad.concat`` drops ``uns``, so a SAM embedding whose key does not imply its metric gets a column for it."""
        for key in self.obsm if provenance.get_step(self._run) in {"sam", "project"} else ():
            metric = (self.sources.get(("obsm", key), source) or Source()).metric
            if key.startswith("X_") and key != "X_pca" and metric not in {None, get_unrecorded_metric(key)}:
                self.obs[get_metric_column(key)] = pd.Categorical.from_codes(np.zeros(self._adata.n_obs, int), [metric])

    def _classify_replacement(
        self, slot_key: SlotKey, checksum: Checksum, *, is_rerun: bool
    ) -> Literal["replace", "keep_edit", "conflict"]:
        """Return ``"keep_edit"`` for an edit that the call carries over. Raise for the counts and the call's input."""
        adata, call, (slot, key) = self._adata, get_call(), slot_key
        if key not in getattr(adata, slot):
            return "replace"
        present, name = getattr(adata, slot)[key], f"adata.{slot}[{key!r}]"
        is_ours = provenance.is_replaceable(adata, slot, key)
        if not is_ours and checksum.digest and _has_digest(slot, present, checksum.digest):
            return "keep_edit" if is_rerun else "replace"
        if re.fullmatch(_SCANPY_KEYS.get(slot, ""), key):
            return "replace"
        if slot == "layers" and not (is_ours and is_rerun) and _holds_counts(adata, key):
            raise ValueError(f"The result would overwrite the counts in {name}. Choose another key_added.")
        if (id(adata), slot, key) in call.inputs and (slot == "layers" or not is_rerun):
            raise ValueError(f"The result would overwrite its input, {name}. Choose another key_added.")
        key_added = call.arguments.get("key_added") if call.function else self._run.partition(":")[2]
        return "replace" if is_ours or (key_added and key in {key_added, f"X_{key_added}"}) else "conflict"


def _describe_conflicts(conflicts: dict[str, bool]) -> str:
    """Return one message for all of ``conflicts``, which maps each slot's name to whether it is an edited output."""
    name, is_edited = next(iter(conflicts.items()))
    history = (
        "has been edited since it was written"
        if is_edited
        else "is not recorded as a result of this package (`ad.concat` drops that record)"
    )
    others = f", and {len(conflicts) - 1} more" if len(conflicts) > 1 else ""
    hint = ", or choose another key_added" if "key_added" in get_call().arguments else ""
    return (
        f"The result would overwrite {name}, which {history}{others}. "
        f"Copy what you need to another key and run `del {', '.join(conflicts)}`{hint}."
    )


class _AxisHashes(dict[str, tuple[str, np.ndarray]]):
    """The digest and the hashes of each axis's names, computed once and reused from earlier checksums."""

    def __init__(self, adata: AnnData, checksums: dict[SlotKey, Checksum]) -> None:
        self._adata, self._stored = adata, dict(axis for checksum in checksums.values() for axis in checksum.axes)

    def __missing__(self, axis: str) -> tuple[str, np.ndarray]:
        names = getattr(self._adata, f"{axis}_names")
        digest = hash_names(names)
        return self.setdefault(axis, (digest, self._stored[digest] if digest in self._stored else hash_values(names)))


def _has_digest(slot: str, value: Any, digest: str) -> bool:
    try:
        return compute_checksum(slot, value).digest == digest
    except (TypeError, ValueError):  # the user's value is of a kind that we never write
        return False


def _holds_counts(adata: AnnData, key: str) -> bool:
    """Whether a layer is named as counts, is the input that the recipe kept, or has whole numbers in sampled cells."""
    recipe = adata.uns.get("recipe_sam")
    if is_named_as_counts(key) or (isinstance(recipe, dict) and key == recipe.get("layer")):
        return True
    if not is_in_memory(layer := adata.layers[key]):
        return False
    values = sp.csr_matrix(layer[:: adata.n_obs // 64 + 1], dtype=np.float64).data
    return bool((values >= 0).all() and (values == values.round()).all() and len(np.unique(values)) > 1)


def check_key_available(adata: AnnData, slot: str, key_added: str | None, step: str) -> None:
    """Raise if ``key_added`` is taken in ``slot``, unless by an previous run of ``step``."""
    if key_added is None or key_added not in getattr(adata, slot):
        return
    if (owner := provenance.get_writer(adata, slot, key_added)) != step:
        raise ValueError(
            f"key_added={key_added!r} would overwrite adata.{slot}[{key_added!r}], from {owner or 'another call'}. "
            "Choose another name, or delete that first."
        )


def _assign_slots(adata: AnnData, changes: dict[tuple[str, str], Any]) -> None:
    for (slot, key), value in changes.items():
        container = getattr(adata, slot)
        if value is not _ABSENT:
            container[key] = value
        elif key in container:
            del container[key]


def _drop_index(value: Any) -> Any:
    # pandas would align a Series on names, which may repeat.
    return value.array if isinstance(value, pd.Series) else value


def _to_storable(value: Any) -> Any:
    """``value`` in the types that come back unchanged from h5ad and zarr."""
    if isinstance(value, dict):
        return {key: _to_storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | pd.Index):
        array = np.asarray(value)
        return array.astype(object) if array.dtype.kind == "U" else array
    # A step may carry over parts of an previous record, which a copy must not share with the original.
    return value.copy() if isinstance(value, np.ndarray | pd.DataFrame) else value


def get_required_result(adata: AnnData, slot: str, key: str, call: str) -> Any:
    """Return ``adata.<slot>[key]``, or name the ``call`` that writes it."""
    provenance.read_provenance(adata)
    container = getattr(adata, slot)
    if key not in container:
        raise ValueError(f"adata.{slot}[{key!r}] is missing. Run `{call}` first.")
    return container[key] if slot == "layers" else load_value(container[key])


def check_names_unchanged(adata: AnnData, axis: Literal["cells", "genes"], digest: str, call: str) -> None:
    """Raise if ``digest`` is not the :func:`hash_names` of the current cells or genes."""
    if hash_names(adata.obs_names if axis == "cells" else adata.var_names) != digest:
        raise ValueError(f"The stored fit is stale: the {axis} have changed since it was made. Run `{call}` again.")
