"""The tabs that recompute the embedding."""

from __future__ import annotations

from typing import Any

import ipywidgets as w

from ... import picture
from ... import settings as fit_settings
from ...session import MAX_UMAP_CELLS
from ..parts import create_field, create_list, create_row, set_options
from .base import NO_OPTION, Panel


class Sam(Panel):
    """SAM's main settings."""

    title = "SAM"

    def build_controls(self) -> list[w.Widget]:
        self.controls = {
            "n_neighbors": create_field(w.BoundedIntText, "Neighbours", min=2, max=10_000),
            "n_comps": create_field(w.BoundedIntText, "Components (0 for the default)", min=0, max=100_000),
            "flavor": create_field(w.Dropdown, "Flavour", options=["adaptive", "paper"]),
            "metric": create_field(
                w.Dropdown,
                "Distance",
                options=[("default", None), *((name, name) for name in ("cosine", "correlation", "euclidean"))],
            ),
            "scaling": create_field(w.Dropdown, "Scale", options=[("genes", None), ("cells", "cells")]),
            "layer": create_field(w.Dropdown, "Layer"),
            "batch_key": create_field(w.Dropdown, "Batches"),
        }
        layouts = [(f"UMAP up to {MAX_UMAP_CELLS:,} cells", None), ("UMAP", True), ("SAM components", False)]
        self.umap = create_field(w.Dropdown, "Then draw", options=layouts)
        self.umap.index = 0
        self._stored: dict[str, Any] = {}
        run = self.create_button("Rerun SAM", lambda: self.session.rerun_sam(**self.get_sam_options()))
        return [*self.controls.values(), self.umap, run]

    def get_sam_options(self) -> dict[str, Any]:
        """The options of a rerun."""
        values = {name: control.value for name, control in self.controls.items()}
        return values | {"n_comps": values["n_comps"] or None, "umap": self.umap.value}

    def reload_options(self) -> None:
        data, stored = self.session.data, fit_settings.get_stored_options(self.session.data, self.session.keys.sam)
        # Edits of the controls persist through steps that leave the fit unchanged.
        values = stored if stored != self._stored else self.get_sam_options()
        self._stored, batches = stored, [*picture.list_label_columns(data), *filter(None, [stored["batch_key"]])]
        set_options(self.controls["layer"], [("X", None), *filter(None, data.layers)], values["layer"])
        set_options(self.controls["batch_key"], [NO_OPTION, *dict.fromkeys(batches)], values["batch_key"])
        for name in ("n_neighbors", "n_comps"):
            self.controls[name].value = int(values.get(name) or 0)
        for name in ("flavor", "metric", "scaling"):
            set_options(self.controls[name], self.controls[name].options, values.get(name))


class Scone(Panel):
    """The ranking of normalisation procedures."""

    title = "scone"

    def build_controls(self) -> list[w.Widget]:
        session = self.session
        self.bio, self.batch = create_field(w.Dropdown, "Biology"), create_field(w.Dropdown, "Batches")
        self.procedures = create_list("procedures", 11)
        self.actions = [
            self.create_button("Ranking", lambda: session.plot("scone_ranking")),
            self.create_button("Biplot", lambda: session.plot("scone_biplot")),
            self.create_button(
                "Apply and rerun SAM",
                lambda: session.use_procedure(self.procedures.value, **self.explorer.get_sam_options()),
            ),
        ]
        run = self.create_button("Run scone", lambda: session.rank_procedures(self.bio.value, self.batch.value))
        return [create_row(self.bio, self.batch), run, self.procedures, create_row(*self.actions)]

    def reload_options(self) -> None:
        data, scores = self.session.data, self.session.procedures
        record = data.uns[self.session.keys.scone or "scone"] if len(scores) else {}
        for control, name in ((self.bio, "bio_key"), (self.batch, "batch_key")):
            set_options(
                control,
                [NO_OPTION, *picture.list_label_columns(data)],
                control.value or record.get("params", {}).get(name),
            )
        options = [
            (f"{row.score:6.2f}  {'[confounded] ' if row.confounded else ''}{row.Index}", row.Index)
            for row in scores.itertuples()
        ]
        set_options(self.procedures, options, record.get("procedure"))
        for button in self.actions:
            button.disabled = not len(scores)
