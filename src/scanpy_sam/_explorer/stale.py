"""Finding the lineages, and their gene trends, that a step has outdated."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from .._anndata.provenance import is_written_by, read_provenance
from .._methods.gam import storage as gam
from .._methods.slingshot import storage as slingshot
from .copies import SlotKey
from .results import get_section

if TYPE_CHECKING:
    from anndata import AnnData


def list_stale_keys(adata: AnnData, changed: Collection[SlotKey] | None) -> list[SlotKey]:
    """List the results whose clusters, embedding or pseudotime are among ``changed``; ``None`` means other cells."""
    provenance = read_provenance(adata)

    def list_outputs(record_key: str) -> set[SlotKey]:
        run = provenance["uns", record_key][0]
        return {
            (slot, key) for (slot, key), entry in provenance.items() if entry[0] == run and key in getattr(adata, slot)
        }

    def is_outdated(record_key: str, inputs: set[SlotKey]) -> bool:
        return changed is None or (("uns", record_key) not in changed and not inputs.isdisjoint({*changed, *stale}))

    stale: set[SlotKey] = set()
    for key in [key for key in adata.uns if is_written_by(adata, "uns", key, slingshot.STEP)]:
        params = get_section(adata, key, "params") or {}
        if is_outdated(key, {("obs", str(params.get("groupby"))), ("obsm", str(params.get("use_rep")))}):
            stale |= list_outputs(key)
    for key in [key for key in adata.uns if is_written_by(adata, "uns", key, gam.STEP)]:
        columns = get_section(adata, key, "pseudotime")
        if columns is not None and is_outdated(key, {("obs", str(column)) for column in columns}):
            stale |= list_outputs(key)
    return sorted(stale)
