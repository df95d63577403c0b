"""The tab that writes results to the AnnData."""

from __future__ import annotations

import ipywidgets as w

from ..parts import create_field, create_row, render_text
from .base import Panel


class Save(Panel):
    """Writing results to the user's object."""

    title = "Save"

    def build_controls(self) -> list[w.Widget]:
        self.effects = w.HTML(layout=w.Layout(max_height="260px", overflow="auto"))
        self.column, self.overwrite = create_field(w.Text, "as"), create_field(w.Checkbox, "Overwrite", indent=False)
        self.results = self.create_button("Save results to adata", self._save_results)
        return [
            self.effects,
            self.results,
            create_row(self.create_button("Save coloured column", self._save_column), self.column),
            self.overwrite,
        ]

    def _save_results(self) -> str:
        self.session.workspace.save_results(overwrite=self.take_overwrite())
        return "Saved the results in adata."

    def _save_column(self) -> str:
        self.session.save_column(self.column.value, overwrite=self.take_overwrite())
        return f"Saved in adata.obs[{self.column.value.strip()!r}]."

    def update(self) -> None:
        workspace, slot_keys = self.session.workspace, dict[str, list[str]]()
        for (slot, key), effect in workspace.list_unsaved().items():
            slot_keys.setdefault(effect, []).append(f"{slot}[{key!r}]")
        lines = [f"Saving will {effect} {', '.join(names)}." for effect, names in slot_keys.items()]
        if len(workspace.levels) > 1:
            lines = ["Of a subset, you can save a column here, or take everything with explorer.to_adata()."]
        self.effects.value = render_text(*lines or ["There are no new results to save."])
        self.results.disabled = not slot_keys or len(workspace.levels) > 1
