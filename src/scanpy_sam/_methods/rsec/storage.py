"""What RSEC stores. Its steps share one run, so a step that is redone removes the results that depended on it."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..._anndata import Labels, fingerprint_labels
from ..._anndata.dendrogram import get_dendrogram_key
from ..._anndata.outputs import Outputs, get_required_result
from ..._anndata.provenance import Source, get_source

if TYPE_CHECKING:
    from anndata import AnnData

    from .solver.space import Space

KEY = "rsec"
#: The sections of ``uns[key]``.
PARAMS, CANDIDATES, CONSENSUS, MERGE = "params", "candidates", "consensus", "merge"


def get_clusterings_key(key: str) -> str:
    """In ``obsm``: a table of integer labels, -1 for unassigned, with a column for each clustering."""
    return f"{key}_clusterings"


def get_unmerged_key(key: str) -> str:
    """In ``obs``: the clusters before merging."""
    return f"{key}_unmerged"


def get_confidence_key(key: str) -> str:
    """In ``obs``: the support for each cell's label."""
    return f"{key}_confidence"


def get_uncertain_key(key: str) -> str:
    """In ``obs``: the cells that ``assign=False`` leaves unassigned."""
    return f"{key}_uncertain"


@dataclass(frozen=True)
class Run:
    """The results of the steps so far. ``record`` is ``uns[key]``, and ``labels`` are codes."""

    record: dict[str, Any] = field(default_factory=dict)
    clusterings: pd.DataFrame | None = None
    consensus: pd.Categorical | None = None
    labels: np.ndarray | None = None
    confidence: np.ndarray | None = None
    dendrogram: dict[str, Any] | None = None
    source: Source | None = None
    is_uncertain: np.ndarray | None = None
    space: Space | None = None
    """The space of the candidates, which saves a second neighbor search within one call. It is not stored."""

    @property
    def params(self) -> Mapping[str, Any]:
        """The settings of the candidates, if there are any."""
        return self.record.get(PARAMS, {})

    def get_votes(self) -> pd.DataFrame | None:
        """The clusterings that the consensus was taken over; before there is one, all of them."""
        if self.clusterings is None or CONSENSUS not in self.record:
            return self.clusterings
        used = [name for name in self.record[CONSENSUS]["clusterings"] if name in self.clusterings]
        return self.clusterings[used] if used else None

    def get_sections(self, *names: str) -> dict[str, Any]:
        """Those of these sections that the record has."""
        return {name: self.record[name] for name in names if name in self.record}


def to_categorical(codes: np.ndarray) -> pd.Categorical:
    """Codes as labels ``"0"``, ``"1"``, …, with missing values for -1."""
    return pd.Categorical.from_codes(codes, pd.Index([str(i) for i in range(codes.max(initial=-1) + 1)], dtype=object))


def compute_digest(*arrays: np.ndarray | str) -> str:
    """A short digest of what a stored test was computed from."""
    parts = (part.encode() if isinstance(part, str) else part.astype("<i8").tobytes() for part in arrays)
    return hashlib.blake2b(b"\0".join(parts), digest_size=8).hexdigest()


def create_outputs(adata: AnnData, key_added: str | None, copy: bool) -> Outputs:
    """The staging area of any step."""
    return Outputs(adata, KEY, None if key_added == KEY else key_added, copy=copy)


def resolve_key(adata: AnnData, key: str | None, key_added: str | None) -> str:
    """The run that a step continues: ``key``, else the one under ``key_added`` if there is one, else the default."""
    if key is not None:
        get_required_result(adata, "uns", key, f"sam.tl.rsec(adata, key_added={key!r})")
        return key
    return (
        key_added
        if key_added and (_get_record(adata, key_added) or get_clusterings_key(key_added) in adata.obsm)
        else KEY
    )


def read_run(adata: AnnData, key: str) -> Run:
    """What later steps build on; empty if nothing has run."""
    source = get_source(adata, "uns", key)
    table = adata.obsm.get(get_clusterings_key(key))
    if table is not None:
        table = pd.DataFrame(table, copy=True).set_axis(adata.obs_names).rename(columns=str).fillna(-1).astype(np.int32)
    column = adata.obs.get(get_unmerged_key(key))
    return Run(_get_record(adata, key), table, None if column is None else pd.Categorical(column), source=source)


def read_votes(adata: AnnData, key: str) -> pd.DataFrame:
    """:meth:`Run.get_votes`, which must exist."""
    votes = read_run(adata, key).get_votes()
    if votes is None:
        raise ValueError(
            f"adata.obsm[{get_clusterings_key(key)!r}] is missing. Run `sam.tl.rsec(adata)`, "
            "`sam.tl.rsec_cluster_many(adata)` or `sam.tl.rsec_consensus(adata, [columns of obs])` first."
        )
    return votes


def read_section(adata: AnnData, key: str, name: str, call: str) -> Any:
    """A section of the record, which ``call`` writes."""
    get_required_result(adata, "uns", key, call)
    record = _get_record(adata, key)
    if name not in record:
        raise ValueError(f"adata.uns[{key!r}][{name!r}] is missing. Run `{call}` first.")
    return record[name]


def write_run(adata: AnnData, out: Outputs, key_added: str | None, run: Run) -> AnnData | None:
    """Store all of ``run``."""
    key = key_added or KEY
    record, dendrogram = run.record, run.dendrogram
    if MERGE in record and run.labels is not None:
        labels = Labels(key, run.labels, list(to_categorical(run.labels).categories))
        fingerprint = {"labels": fingerprint_labels(adata, labels)}
        record, dendrogram = record | {MERGE: record[MERGE] | fingerprint}, dendrogram and dendrogram | fingerprint
    out.uns[key] = record
    if run.clusterings is not None:
        out.obsm[get_clusterings_key(key)] = run.clusterings
    if run.consensus is not None:
        out.obs[get_unmerged_key(key)] = run.consensus
    if run.labels is not None:
        out.obs[key] = to_categorical(run.labels)
    if run.confidence is not None:
        out.obs[get_confidence_key(key)] = run.confidence.astype(np.float32)
    if run.is_uncertain is not None:
        out.obs[get_uncertain_key(key)] = run.is_uncertain
    if dendrogram is not None:
        out.uns[get_dendrogram_key(key)] = dendrogram
    return out.write(run.source)


def _get_record(adata: AnnData, key: str) -> dict[str, Any]:
    record = adata.uns.get(key)
    return dict(record) if isinstance(record, Mapping) and {CANDIDATES, CONSENSUS, MERGE} & set(record) else {}
