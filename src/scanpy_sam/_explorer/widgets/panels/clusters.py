"""The clustering tab."""

from __future__ import annotations

import ipywidgets as w
import pandas as pd

from ..parts import create_field, create_row, render_text, set_options
from .base import Panel

_LEVELS = ("broad", "types", "subtypes")


class Clusters(Panel):
    """Clustering, and the cut of RSEC's hierarchy."""

    title = "Clusters"

    def build_controls(self) -> list[w.Widget]:
        cluster = self.session.cluster_cells
        self.resolution = create_field(w.BoundedFloatText, "Resolution", value=1, min=0.001, max=100, step=0.1)
        self.size = create_field(w.BoundedIntText, "Minimum size (0: auto)", value=0, max=1_000_000)
        self.level = create_field(w.Dropdown, "Level")
        self.bind_action(self.level, lambda level: self.session.merge_clusters(level=level))
        self.count = create_field(w.BoundedIntText, "At most", value=1, min=1, max=1_000_000)
        self.bind_action(self.count, lambda count: self.session.merge_clusters(level=count))
        self.cutoff = create_field(w.FloatSlider, "Merge cutoff", max=1, step=0.001, readout_format=".3f")
        self.cutoff.continuous_update = False
        self.bind_action(self.cutoff, lambda cutoff: self.session.merge_clusters(round(cutoff, 6)))
        self.tree = self.create_button("Show the hierarchy", lambda: self.session.plot("merge_tree"))
        self.note = w.HTML()
        return [
            create_row(
                self.resolution,
                self.create_button("Leiden", lambda: cluster("leiden", resolution=self.resolution.value)),
            ),
            create_row(
                self.size,
                self.create_button("HDBSCAN", lambda: cluster("hdbknn", min_cluster_size=self.size.value or None)),
            ),
            self.create_button("Run RSEC", lambda: cluster("rsec")),
            create_row(self.level, self.count),
            self.cutoff,
            self.tree,
            self.note,
        ]

    def update(self) -> None:
        cutoff, clusters = self.session.merge_cutoff, self.session.data.obs.get(self.session.keys.rsec or "rsec", ())
        level, n_clusters = self.session.merge_level, pd.Series(clusters).nunique()
        for control in (self.level, self.count, self.cutoff, self.tree):
            control.disabled = cutoff is None
        set_options(self.level, _LEVELS if level in _LEVELS else [("custom", level), *_LEVELS], level)
        self.count.value = max(n_clusters, 1)
        is_numeric = not isinstance(cutoff, str | None)
        self.cutoff.value, self.cutoff.readout = cutoff if is_numeric else 0, is_numeric
        rule = f"R's rule, at cutoff {cutoff}" if is_numeric else "the test of each split; the slider selects R's rule"
        self.note.value = "" if cutoff is None else render_text(f"{n_clusters} clusters, by {rule}.")
