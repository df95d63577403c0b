"""The tabs that colour and select cells."""

from __future__ import annotations

import ipywidgets as w
import numpy as np

from ... import picture
from ..parts import create_field, create_row, format_gene_rows, render_text, set_options
from .base import NO_OPTION, Panel


class Colour(Panel):
    """The embedding and its colours."""

    title = "Colour"

    def build_controls(self) -> list[w.Widget]:
        show = self.session.show
        self.basis = self.bind_action(create_field(w.Dropdown, "Embedding"), lambda key: show(basis=key))
        self.axes = [w.BoundedIntText(1, min=1, max=10_000, tooltip=f"Column on {axis}") for axis in "xy"]
        for box in self.axes:
            box.layout = w.Layout(width="48px", flex="0 0 auto")
            self.bind_action(box, lambda _: show(dimensions=tuple(axis.value - 1 for axis in self.axes)))
        self.column = self.bind_action(create_field(w.Dropdown, "Column"), lambda key: show(color=key, is_gene=False))
        self.search = create_field(w.Text, "Gene", placeholder="Search; highest SAM weight first")
        self.search.observe(lambda _: self.explorer.sync_controls(self.update), "value")
        self.genes = self.create_gene_list("genes", 14)
        self.averaged = create_field(w.Checkbox, "Average genes over neighbours", indent=False)
        self.bind_action(self.averaged, lambda on: show(averaged=on))
        self.export = self.create_export_button("gene_weights")
        embedding = create_row(self.basis, *self.axes)
        return [embedding, self.column, self.search, self.genes, create_row(self.averaged, self.export)]

    def update(self) -> None:
        data, display = self.session.data, self.session.display
        set_options(self.basis, picture.list_embeddings(data), display.basis)
        for box, column in zip(self.axes, display.dimensions, strict=True):
            box.value = column + 1
        set_options(self.column, [NO_OPTION, *data.obs.columns], None if display.is_gene else display.color)
        weights = self.session.search_genes(self.search.value).items()
        set_options(self.genes, [(str(g) if np.isnan(x) else f"{x:.2f}  {g}", g) for g, x in weights], self.gene)
        self.averaged.value, self.export.disabled = display.averaged, not self.session.has_fit


class Selection(Panel):
    """The lassoed cells."""

    title = "Lasso"

    def build_controls(self) -> list[w.Widget]:
        self.count, self.markers = w.HTML(), self.create_gene_list("markers", 11)
        self.column, self.label = create_field(w.Text, "Column", value="selection"), create_field(w.Text, "Label")
        self.overwrite = create_field(w.Checkbox, "Overwrite", indent=False)
        self.actions = [
            self.create_button("Find markers", self.session.find_markers),
            self.create_button("Clear", lambda: self.session.select_cells([])),
            self.create_button(
                "Rerun SAM on these cells", lambda: self.session.rerun_selection(**self.explorer.get_sam_options())
            ),
            self.create_button("Save label to adata", self._save),
        ]
        find, clear, rerun, save = self.actions
        self.export = self.create_export_button("markers")
        return [
            self.count,
            self.markers,
            create_row(find, self.export, clear),
            rerun,
            create_row(self.column, self.label),
            create_row(save, self.overwrite),
        ]

    def _save(self) -> str:
        self.session.save_label(self.column.value, self.label.value, overwrite=self.take_overwrite())
        return f"Saved in adata.obs[{self.column.value.strip()!r}]."

    def update(self) -> None:
        count, markers = int(self.session.selection.sum()), self.session.markers
        caption = " Their markers, for ranking only:" if markers else ""
        self.count.value = render_text(
            f"{count:,} cells selected.{caption}" if count else "Drag around cells to select them."
        )
        set_options(self.markers, format_gene_rows(markers.table if markers else None), self.gene)
        for button in self.actions:
            button.disabled = not count
        self.export.disabled = markers is None
