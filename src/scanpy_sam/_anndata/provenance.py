"""``uns['scanpy_sam']``: the format version, the calls so far, and which call wrote each key from what."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING, Any

import numpy as np

from .arguments import serialize_arguments
from .checksums import SLOT_AXES, Checksum, matches_checksum
from .context import Call

if TYPE_CHECKING:
    from anndata import AnnData

PROVENANCE_KEY = "scanpy_sam"
FORMAT = 2
#: SAM's default embedding, and the metric that it has unless a record says otherwise.
SAM_EMBEDDING, SAM_METRIC = "X_sam", "cosine"
#: Scanpy's PCA, and its name under the ``ScanpyV2Preview`` preset.
PCA_EMBEDDINGS = ("X_pca", "pca")
#: The other default outputs of ``tl.sam`` that ``ad.concat`` may keep.
_SAM_OUTPUTS = {
    "var": ("sam_weight", "sam_dispersion", "sam_rank"),
    "varm": ("sam_loadings", "sam_moments"),
    "obsm": (SAM_EMBEDDING, "sam_batch_correction"),
}


@dataclass(frozen=True)
class Source:
    """Where an output came from.

    For a layer that we write, ``units`` and ``base`` describe that layer, and ``layer`` names its parent.
    For anything else they describe ``layer``, the matrix that was read. ``layer=None`` is ``X``, or with ``raw``
    ``raw.X``.
    """

    layer: str | None = None
    units: str | None = None
    base: float | None = None
    #: Of an embedding: the distance that suits it.
    metric: str | None = None
    #: The units inferred for ``layer`` then. If others are inferred now, ``units`` is out of date.
    looked_like: str | None = None
    raw: bool = False


SlotKey = tuple[str, str]
Entries = dict[SlotKey, tuple[str, Source | None]]
_SOURCE_FIELDS = [field.name for field in fields(Source)]


def _read_table(adata: AnnData, name: str) -> list[list[str]]:
    """A table of the record. Format 1 has only ``outputs``, and ``ad.concat`` may drop any of them."""
    record = adata.uns.get(PROVENANCE_KEY, {})
    if not isinstance(record, Mapping):
        raise ValueError(f"adata.uns[{PROVENANCE_KEY!r}] is reserved for this package's record. Rename that entry.")
    if record.get("format", FORMAT) > FORMAT:
        raise ValueError(
            f"These results are in format {record['format']}, and this release of scanpy_sam reads formats up to "
            f"{FORMAT}. Upgrade scanpy_sam."
        )
    return np.asarray(record.get(name, [])).tolist()


def read_provenance(adata: AnnData) -> Entries:
    """Map each (slot, key) that we wrote to its run and its source."""
    entries: Entries = {}
    for slot, key, run, *texts in _read_table(adata, "outputs"):
        # Format 1 lacks the last column, which then has its default.
        values: dict[str, Any] = {name: text for name, text in zip(_SOURCE_FIELDS, texts, strict=False) if text}
        values |= {name: convert(values[name]) for name, convert in (("base", float), ("raw", bool)) if name in values}
        entries[slot, key] = (run, Source(**values) if values else None)
    return entries or _recover_entries(adata)


def _recover_entries(adata: AnnData) -> Entries:
    """``ad.concat`` drops the record. An ``X_sam`` that equals the PCA is still known to be from ``tl.sam``."""
    embedding = adata.obsm.get(SAM_EMBEDDING)
    for key in PCA_EMBEDDINGS if isinstance(embedding, np.ndarray) else ():
        if isinstance(copy := adata.obsm.get(key), np.ndarray) and np.array_equal(embedding, copy):
            outputs = [(slot, name) for slot in _SAM_OUTPUTS for name in _SAM_OUTPUTS[slot]] + [("obsm", key)]
            if "PCs" in adata.varm and np.array_equal(adata.varm["PCs"], adata.varm.get("sam_loadings")):
                outputs.append(("varm", "PCs"))
            return {(slot, name): ("sam:", None) for slot, name in outputs if name in getattr(adata, slot)}
    return {}


def read_checksums(adata: AnnData) -> dict[SlotKey, Checksum]:
    """The checksum of each output that has one."""
    rows = _read_table(adata, "checksums")
    arrays = adata.uns[PROVENANCE_KEY].get("hashes", {}) if rows else {}
    checksums = {}
    for slot, key, digest, *columns in rows:
        axis_digests = columns[: len(SLOT_AXES[slot])]
        if slot == "uns":
            checksums[slot, key] = Checksum(digest, np.empty(0, np.uint16))
        elif all(name in arrays for name in (digest, *axis_digests)):
            axes = tuple((name, np.asarray(arrays[name])) for name in axis_digests)
            checksums[slot, key] = Checksum(digest, np.asarray(arrays[digest]), axes)
    return checksums


@cache
def _get_version() -> str:
    try:
        return metadata.version("scanpy_sam")
    except metadata.PackageNotFoundError:
        return "unknown"


def serialize_provenance(
    adata: AnnData, entries: Entries, checksums: dict[SlotKey, Checksum], call: Call
) -> dict[str, Any]:
    """The record after ``call``, in tables of text, which every AnnData release writes to both h5ad and zarr."""
    outputs = [
        [slot, key, run, *(str(value or "") for value in asdict(source or Source()).values())]
        for (slot, key), (run, source) in entries.items()
    ]
    rows: list[list[str]] = []
    arrays: dict[str, np.ndarray] = {}
    for (slot, key), checksum in checksums.items():
        if (slot, key) in entries and checksum.digest:
            rows.append([slot, key, checksum.digest, *[*(name for name, _ in checksum.axes), "", ""][:2]])
            arrays |= {checksum.digest: checksum.details, **dict(checksum.axes)} if checksum.axes else {}
    calls = _read_table(adata, "calls")
    if call.function:
        latest = [call.function, _get_version(), call.seed, serialize_arguments(call.arguments)]
        calls = [*(row for row in calls if row != latest), latest]
    tables = {"outputs": outputs, "checksums": rows, "calls": calls}
    return {"format": FORMAT, "hashes": arrays} | {name: np.array(t, object) for name, t in tables.items() if t}


def get_step(run: str) -> str:
    """The step that a run belongs to. ``scone_apply <key>`` amends scone's record, and so counts as scone."""
    return "scone" if run.startswith("scone_apply ") else run.partition(":")[0]


def get_writer(adata: AnnData, slot: str, key: str) -> str:
    """The step that wrote ``adata.<slot>[key]``; empty if none of ours did."""
    return get_step(read_provenance(adata).get((slot, key), ("", None))[0])


def is_written_by(adata: AnnData, slot: str, key: str, step: str) -> bool:
    """Whether a run of ``step`` wrote ``adata.<slot>[key]``, which may have been edited since."""
    return get_writer(adata, slot, key) == step


def is_replaceable(adata: AnnData, slot: str, key: str, *, sample_only: bool = False) -> bool:
    """Whether ``adata.<slot>[key]`` is absent, or was written by this package and is unchanged since.

    Outputs of format 1 have no checksum, and count as unchanged. ``sample_only`` spares a pass over a matrix.
    """
    if key not in getattr(adata, slot):
        return True
    if (slot, key) not in read_provenance(adata):
        return False
    checksum = read_checksums(adata).get((slot, key))
    return checksum is None or matches_checksum(adata, slot, key, checksum, sample_only=sample_only)


def get_source(adata: AnnData, slot: str, key: str | None) -> Source | None:
    """The recorded source of ``adata.<slot>[key]``, if we wrote it. A layer or PCA that was replaced since has none."""
    source = read_provenance(adata).get((slot, str(key)), (None, None))[1]
    is_checked = slot == "layers" or (slot == "obsm" and key in PCA_EMBEDDINGS)
    return None if source and is_checked and not is_replaceable(adata, slot, str(key), sample_only=True) else source
