"""Keys and stored layout of ``tl.differential_expression`` and ``tl.differential_abundance``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ... import _anndata

if TYPE_CHECKING:
    from anndata import AnnData

DIFFERENTIAL_EXPRESSION, DIFFERENTIAL_ABUNDANCE = "differential_expression", "differential_abundance"


def read_record(adata: AnnData, step: str, key: str | None) -> dict[str, Any]:
    """The record of ``step``, with the groups in its tables under their current names."""
    option = "" if key in {None, step} else f", key_added={key!r}"
    call = f"sam.tl.{step}(adata, groupby, condition_key=..., sample_key=..., reference=...{option})"
    record = _anndata.get_required_result(adata, "uns", key or step, call)
    if not isinstance(record, Mapping) or record.get("params", {}).get("step") != step:
        raise ValueError(f"adata.uns[{key or step!r}] is not a result of sam.tl.{step}. Run `{call}` first.")
    names = list(record["results"]["group"].cat.categories)
    match = _anndata.match_labels(adata, record["labels"], key=record["params"]["groupby"], names=names, call=call)
    tables = {name: record[name] for name in ("results", "comparisons")}
    return dict(record) | {
        name: table.assign(group=table["group"].cat.rename_categories(match.names)) for name, table in tables.items()
    }
