"""Which of the stored results the explorer works with, whatever ``key_added`` they were made with."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._methods.rsec import storage as rsec
from .._methods.sam.storage import SamKeys, read_fit
from .._methods.scone.storage import SCONE, get_scored_key
from .._methods.slingshot import storage as slingshot

if TYPE_CHECKING:
    from anndata import AnnData


@dataclass(frozen=True)
class Keys:
    """The ``key_added`` of each result. ``None`` is the default, and stands for a result that is missing too."""

    sam: str | None = None
    neighbors: str | None = None
    rsec: str | None = None
    slingshot: str | None = None
    scone: str | None = None


def has_fit(adata: AnnData, key: str | None) -> bool:
    """Whether SAM has run with ``key_added=key``."""
    try:
        return read_fit(adata, key)[0] == SamKeys.from_key(key)
    except ValueError:
        return False


def has_lineages(adata: AnnData, key: str | None) -> bool:
    """Whether Slingshot's pseudotimes are there."""
    key = key or slingshot.KEY
    return slingshot.get_weights_key(key) in adata.obsm and slingshot.get_pseudotime_key(key, 0) in adata.obs


def get_section(adata: AnnData, key: str, name: str) -> Any:
    """``adata.uns[key][name]``, or ``None``."""
    record = adata.uns.get(key)
    return record.get(name) if isinstance(record, Mapping) else None


def select_keys(adata: AnnData, before: Keys, basis: str | None = None, column: str | None = None) -> Keys:
    """Of each kind, the result that is on display; else the one ``before``; else the default one; else the last."""
    names = [None, *(name for name in reversed(list(adata.uns)) if isinstance(name, str))]

    def choose_key(kept: str | None, shown: dict[str | None, bool]) -> str | None:
        return max(shown, key=lambda key: (shown[key], key == kept), default=kept)

    def find_records(default: str, is_one: Callable[[str], bool]) -> dict[str | None, str]:
        keys = {name: name or default for name in names if name != default}
        return {name: key for name, key in keys.items() if is_one(key)}

    fits = [None, *(name.removesuffix("_fit") for name in names if name and name.endswith("_fit"))]
    fits = [key for key in fits if has_fit(adata, key)]
    sam = choose_key(before.sam, {key: basis == SamKeys.from_key(key).embedding for key in fits})
    clusterings = find_records(rsec.KEY, lambda key: _is_rsec(adata, key))
    lineages = {name: name or slingshot.KEY for name in names if name != slingshot.KEY and has_lineages(adata, name)}
    # Marker tests have "scores" too, but not as a table.
    rankings = find_records(SCONE, lambda key: "score" in getattr(get_section(adata, key, "scores"), "columns", ()))
    graphs = find_records("neighbors", lambda key: get_section(adata, key, "distances_key") is not None)
    return Keys(
        sam,
        sam if fits else next(iter(graphs), None),
        choose_key(
            before.rsec, {name: column in {key, rsec.get_unmerged_key(key)} for name, key in clusterings.items()}
        ),
        choose_key(before.slingshot, {name: _is_lineage_column(column, key) for name, key in lineages.items()}),
        choose_key(before.scone, {name: column == get_scored_key(key) for name, key in rankings.items()}),
    )


def _is_rsec(adata: AnnData, key: str) -> bool:
    find_records = any(
        get_section(adata, key, name) is not None for name in (rsec.CANDIDATES, rsec.CONSENSUS, rsec.MERGE)
    )
    return find_records and (key in adata.obs or rsec.get_clusterings_key(key) in adata.obsm)


def _is_lineage_column(column: str | None, key: str) -> bool:
    return str(column).startswith((slingshot.get_pseudotime_key(key), slingshot.get_lineage_key(key)))
