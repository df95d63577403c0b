"""The lineages tab."""

from __future__ import annotations

import ipywidgets as w

from .... import _anndata
from ...._methods.slingshot import storage as slingshot
from ...._methods.slingshot.tables import lineages
from ... import picture, results
from ..parts import create_field, create_row, format_gene_rows, render_text, set_options
from .base import Panel


class Lineages(Panel):
    """Slingshot and gene trends."""

    title = "Lineages"

    def build_controls(self) -> list[w.Widget]:
        session = self.session
        self.from_cell = self.create_button("Find lineages from the clicked cell", session.find_lineages_from_selection)
        self.groupby = self.bind_action(create_field(w.Dropdown, "Clusters"), self._select_groupby)
        self.root = create_field(w.Dropdown, "Root")
        find = self.create_button("Find lineages", lambda: session.find_lineages(self.groupby.value, self.root.value))
        self.curves = create_field(w.Checkbox, "Curves", indent=False)
        self.bind_action(self.curves, lambda is_ticked: session.show(curves=is_ticked))
        self.paths = w.HTML(layout=w.Layout(max_height="80px", overflow="auto")).add_class("sam-paths")
        self.test = create_field(w.Dropdown, "Test", options=["association", "start_end", "end", "pattern", "early"])
        self.rank = self.create_button("Rank genes", lambda: session.show_trends(test=self.test.value))
        self.genes = self.create_gene_list("trends", 6, on_select=session.show_trends)
        self.trend = self.create_button("Trend of the coloured gene", lambda: session.show_trends(self.gene))
        self.export = self.create_export_button("lineage_genes")
        self._ranked: list[tuple[str, str]] = []
        return [
            self.from_cell,
            create_row(self.groupby, self.root),
            create_row(find, self.curves),
            self.paths,
            create_row(self.test, self.rank),
            self.genes,
            create_row(self.trend, self.export),
        ]

    def _select_groupby(self, groupby: str) -> None:
        self.session.show(color=groupby, is_gene=False)
        self._list_roots(self.root.value)

    def _list_roots(self, root: str | None) -> None:
        data, key = self.session.data, self.groupby.value
        has_labels = key is not None and data.obs[key].notna().any()
        set_options(self.root, _anndata.read_labels(data, key).names if has_labels else [], root)

    def _read_paths(self, key: str) -> dict[str, list[str]]:
        try:
            return lineages(self.session.data, key=key) if self.session.has_lineages else {}
        except ValueError:  # projected cells have no tree, and a tree is stale once its clusters have changed
            return {}

    def reload_options(self) -> None:
        data, color, key = self.session.data, self.session.display.color, self.session.keys.slingshot or slingshot.KEY
        columns, paths = picture.list_label_columns(data), self._read_paths(key)
        if paths:
            groupby, root = results.get_section(data, key, "params")["groupby"], next(iter(paths.values()))[0]
        else:
            groupby, root = color if color in columns else self.groupby.value, self.root.value
        set_options(self.groupby, columns, groupby)
        self._list_roots(root)
        self.paths.value = render_text(*(f"Lineage {name}: {' → '.join(path)}" for name, path in paths.items()))
        self._ranked = format_gene_rows(self.session.ranking)

    def update(self) -> None:
        has_lineages = self.session.has_lineages
        set_options(self.genes, self._ranked, self.gene)
        self.curves.value = self.session.display.curves and has_lineages
        self.curves.disabled = self.rank.disabled = not has_lineages
        self.trend.disabled = not has_lineages or self.gene is None
        self.export.disabled = not self._ranked
        self.from_cell.disabled = not self.session.selection.any()
