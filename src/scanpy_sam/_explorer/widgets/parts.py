"""Small controls, and the only code that writes HTML. All text from the data is escaped here."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING, Any

import ipywidgets as w
import numpy as np

if TYPE_CHECKING:
    import pandas as pd

    from ..picture import Coloring

_MAX_LEGEND_ENTRIES, _MAX_LISTED_GENES = 60, 50


def create_field(kind: type[w.Widget], description: str, **options: Any) -> Any:
    """A control that fills its row."""
    layout = w.Layout(width="auto", flex="1 1 auto", min_width="0")
    return kind(description=description, layout=layout, style={"description_width": "initial"}, **options)


def create_list(name: str, rows: int) -> w.Select:
    """A list whose columns line up."""
    return w.Select(rows=rows, layout=w.Layout(width="auto")).add_class("sam-fixed").add_class(f"sam-{name}")


def create_row(*children: w.Widget) -> w.HBox:
    """Controls side by side."""
    return w.HBox(children, layout=w.Layout(flex="0 0 auto"))


def set_options(control: Any, options: Iterable[Any], value: Any = None) -> None:
    """Set the choices of a control. It takes ``value`` if that is among them."""
    pairs = tuple(option if isinstance(option, tuple) else (str(option), option) for option in options)
    if pairs != tuple(control.options):
        control.index = None
        control.options = pairs
    values = [pair[1] for pair in pairs]
    fallback = 0 if values and isinstance(control, w.Dropdown) else None
    control.index = values.index(value) if value in values else fallback


def format_gene_rows(table: pd.DataFrame | None) -> list[tuple[str, str]]:
    """The first rows of a table of tested genes, as options."""
    if table is None:
        return []
    rows = table.drop_duplicates("names").head(_MAX_LISTED_GENES).itertuples()
    return [
        (f"{r.names:<14} log2FC {r.logfoldchanges:5.1f}  FDR {_format_p_value(r.pvals_adj)}", r.names) for r in rows
    ]


def _format_p_value(p: float) -> str:
    return "<1e-99" if p < 1e-99 else f"{p:.2g}"


def render_text(*paragraphs: str, color: str = "inherit") -> str:
    """Plain text as HTML."""
    return "".join(f'<div style="color: {color}">{escape(paragraph)}</div>' for paragraph in paragraphs)


def render_code(code: str) -> str:
    """Code as HTML."""
    return f"<pre>{escape(code, quote=False)}</pre>"


def render_legend(coloring: Coloring) -> str:
    """The title, with a colour bar or a swatch for each label."""
    sizes = np.bincount(coloring.codes, minlength=len(coloring.palette)).tolist()
    parts = [f"<b>{escape(str(coloring.title))}</b>"]
    if coloring.limits is not None:
        shades = ", ".join(coloring.palette[:-1])
        bar = f"display: inline-block; width: 140px; height: 10px; background: linear-gradient(to right, {shades})"
        parts.append(f'{coloring.limits[0]:.3g} <span style="{bar}"></span> {coloring.limits[1]:.3g}')
    labels = coloring.labels or []
    parts += map(_render_swatch, labels[:_MAX_LEGEND_ENTRIES], coloring.palette, sizes)
    if len(labels) > _MAX_LEGEND_ENTRIES:
        parts.append(f"and {len(labels) - _MAX_LEGEND_ENTRIES} more")
    if sizes[-1]:
        parts.append(_render_swatch("missing", coloring.palette[-1], sizes[-1]))
    return " ".join(f'<span style="display: inline-block; margin-right: 10px">{part}</span>' for part in parts)


def _render_swatch(label: str, color: str, size: int) -> str:
    return f'<span title="{size:,} cells"><i class="sam-swatch" style="background: {color}"></i>{escape(label)}</span>'
