"""The explorer's state and actions, without widgets."""

from __future__ import annotations

import io
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from .. import _anndata
from .._methods.gam.tables import lineage_genes
from .._methods.rsec import storage as rsec
from .._methods.sam.storage import SamKeys
from .._methods.sam.tables import gene_weights
from .._methods.scone.storage import SCONE
from .._methods.slingshot import storage as slingshot
from . import picture, results
from . import settings as fit_settings
from .copies import is_in_memory
from .drawing import DisplayOptions, draw_picture
from .script import IMPORTS, Code, format_call, format_selection
from .workspace import Workspace

if TYPE_CHECKING:
    from anndata import AnnData

#: By default, a rerun of more cells than this is shown on SAM's components, because UMAP would take minutes.
MAX_UMAP_CELLS = 20_000
_N_TREND_GENES = 200


@dataclass(frozen=True)
class Report:
    """A table of genes or a figure as PNG, with its code."""

    code: list[str]
    table: pd.DataFrame | None = None
    figure: bytes | None = None


class Session:
    """One explorer. An action either succeeds, or raises and leaves everything as it was."""

    def __init__(
        self, adata: AnnData, basis: str | None = None, *, color: str | None = None, layer: str | None = None
    ) -> None:
        self.keys = results.select_keys(adata, results.Keys())
        if not adata.n_obs or not (bases := picture.list_embeddings(adata, SamKeys.from_key(self.keys.sam).embedding)):
            raise ValueError("adata has no embedding to draw. Run `sam.tl.sam(adata)` or `sc.pp.pca(adata)` first.")
        _anndata.check_option("layer", layer, [None, *filter(None, adata.layers)])
        self.workspace, self._layer = Workspace(adata), layer
        self.selection = np.zeros(adata.n_obs, bool)
        self.markers: Report | None = None
        self.report: Report | None = None
        self._parent_displays: dict[int, DisplayOptions] = {}
        self.display = DisplayOptions(bases[0], curves=self.has_lineages)
        color = next(iter(picture.list_label_columns(adata)), None) if color is None else color
        self.show(basis=basis or bases[0], color=color, is_gene=color is not None and color not in adata.obs)

    @property
    def data(self) -> AnnData:
        """The cells on display. Only actions may change it."""
        return self.workspace.level.data

    @property
    def name(self) -> str:
        """The variable of :attr:`data` in the code."""
        return self.workspace.level.name

    @property
    def layer(self) -> str | None:
        """The matrix of gene colours and markers."""
        return self._layer or fit_settings.get_fit_source(self.data, self.keys.sam).layer

    @property
    def has_fit(self) -> bool:
        """Whether SAM has run."""
        return results.has_fit(self.data, self.keys.sam)

    @property
    def has_lineages(self) -> bool:
        """Whether Slingshot has run."""
        return results.has_lineages(self.data, self.keys.slingshot)

    @property
    def code(self) -> str:
        """The steps so far, and then the code of whatever is on display."""
        reports = [report.code for report in (self.markers, self.report) if report]
        return "\n\n".join(map("\n".join, [IMPORTS, self.workspace.lines, *reports, self.picture.code])) + "\n"

    def to_adata(self) -> AnnData:
        """A full copy of the cells on display."""
        return self.data.copy() if is_in_memory(self.data) else self.data.to_memory(copy=True)

    def search_genes(self, query: str = "", limit: int = 200) -> pd.Series:
        """The weights of genes whose names contain ``query``: an exact match, then by weight. NaN without a fit."""
        weights = pd.Series(np.nan, self.data.var_names)
        if self.has_fit:
            weights = gene_weights(self.data, key=self.keys.sam).set_index("names")["scores"]
        weights = pd.concat([weights, pd.Series(np.nan, self._gene_names[self.data.n_vars :])])
        names, query = weights.index.astype(str).str.casefold(), query.strip().casefold()
        matches = np.flatnonzero(names.str.contains(query, regex=False) & ~weights.index.duplicated())
        return weights.iloc[matches[np.argsort(names[matches] != query, kind="stable")[:limit]]]

    @property
    def _gene_names(self) -> pd.Index:
        """The genes of the matrix, and then those that only ``raw`` has kept."""
        names, raw = self.data.var_names, self.data.raw
        return names if raw is None else names.append(raw.var_names[~raw.var_names.isin(names)])

    def show(self, **changes: Any) -> None:
        """Change some fields of the :class:`DisplayOptions`."""
        display, bases = replace(self.display, **changes), picture.list_embeddings(self.data)
        if display.basis not in bases and f"X_{display.basis}" in bases:
            display = replace(display, basis=f"X_{display.basis}")
        _anndata.check_option("basis", display.basis, bases)
        if display.basis != self.display.basis and "dimensions" not in changes:
            display = replace(display, dimensions=(0, 1))
        if not all(0 <= column < self.data.obsm[display.basis].shape[1] for column in display.dimensions):
            raise ValueError(
                f"adata.obsm[{display.basis!r}] has only {self.data.obsm[display.basis].shape[1]} columns."
            )
        if display.is_gene and display.color not in self._gene_names:
            if not (matches := _anndata.match_genes(self._gene_names, [display.color]).get(str(display.color).strip())):
                raise ValueError(f"color={display.color!r} is neither a column of adata.obs nor a gene.")
            display = replace(display, color=self._gene_names[matches[0]])
        before = self.keys
        self.keys = results.select_keys(self.data, before, display.basis, None if display.is_gene else display.color)
        try:
            self.picture = draw_picture(self.data, self.name, display, self.keys, self.layer)
            self.display = display
        except BaseException:
            self.keys = before
            raise

    def select_cells(self, cells: Any) -> None:
        """Select cells by position, name or mask."""
        cells, mask = np.asarray(cells), np.zeros(self.data.n_obs, bool)
        if cells.dtype.kind in "OUT":
            if len(unknown := pd.Index(cells).difference(self.data.obs_names)):
                raise ValueError(f"These cells are not on display: {_anndata.format_first_values(unknown)}.")
            cells = self.data.obs_names.isin(cells)
        try:
            mask[cells if cells.size else []] = True
        except IndexError:
            raise ValueError(f"Select by names, positions or a mask of the {len(mask):,} cells on display.") from None
        self.selection, self.markers = mask, None

    def find_markers(self) -> None:
        """Test the selected cells against the rest."""
        self._require_selection(2, n_left=1)
        units = fit_settings.get_declared_units(self.data, self.keys.sam, self.layer)
        options = {"groups": "selected", "layer": self.layer, "units": units, "key_added": "lasso"}
        variables, code = self.workspace.run_on_scratch(
            format_selection("scratch", self.selection),
            "scratch.obs['lasso'] = pd.Categorical.from_codes(cells.astype(int), ['rest', 'selected'])",
            format_call("sam.tl.markers", "scratch", "lasso", **options),
            "markers = " + format_call("sam.get.markers", "scratch", key="lasso", log2fc_min=0),
        )
        self.markers = Report(code, variables["markers"])

    def rerun_sam(self, *, umap: bool | None = None, **settings: Any) -> None:
        """Run SAM again on the cells on display, with some of its options changed."""
        lines, basis = self._format_refit(self.name, self.data.n_obs, umap, settings)
        self.workspace.run_step(*lines)
        self._refresh_display(basis=basis, curves=False)

    def rerun_selection(self, *, umap: bool | None = None, **settings: Any) -> None:
        """Run SAM on the selected cells alone, and display them."""
        self._require_selection(3, n_left=1)
        lines, basis = self._format_refit(self.workspace.next_name, int(self.selection.sum()), umap, settings)
        self.workspace.enter_subset(self.selection, *lines)
        self._parent_displays[len(self.workspace.levels) - 1] = self.display
        self._refresh_display(basis=basis, curves=False)

    def leave_subset(self, *, discard: bool = False) -> None:
        """Return to the cells that the subset was taken from. Unsaved results of the subset need ``discard``."""
        self.workspace.leave_subset(discard=discard)
        self._refresh_display(**vars(self._parent_displays[len(self.workspace.levels)]))

    def undo_step(self) -> None:
        """Take back the last step."""
        depth = len(self.workspace.levels)
        self.workspace.undo_step()
        self._refresh_display(**(vars(self._parent_displays[depth - 1]) if len(self.workspace.levels) < depth else {}))

    def cluster_cells(self, method: Literal["leiden", "hdbknn", "rsec"], **options: Any) -> None:
        """Cluster the cells on display, and colour them by the result."""
        _anndata.check_option("method", method, ("leiden", "hdbknn", "rsec"))
        key = self.keys.rsec if method == "rsec" else None
        if method == "leiden":
            options |= {"neighbors_key": self.keys.neighbors, "flavor": "igraph", "n_iterations": 2}
            self.workspace.run_step(format_call("sc.tl.leiden", self.name, **options))
        else:
            self.workspace.run_step(
                format_call(f"sam.tl.{method}", self.name, **options, use_rep=self._use_rep, key_added=key)
            )
        self._refresh_display(color=key or method, is_gene=False)
        if method == "rsec":
            self.plot("merge_tree")

    @property
    def merge_cutoff(self) -> float | str | None:
        """RSEC's cutoff, if it has merged clusters."""
        merged = results.get_section(self.data, self.keys.rsec or rsec.KEY, rsec.MERGE)
        return None if merged is None else merged["cutoff"]

    @property
    def merge_level(self) -> str | int | None:
        """The level at which RSEC's hierarchy is cut, unless a numeric cutoff decides."""
        if self.merge_cutoff != "auto":
            return None
        return results.get_section(self.data, self.keys.rsec or rsec.KEY, rsec.MERGE).get("level", "types")

    def merge_clusters(self, cutoff: float | None = None, level: str | int | None = None) -> None:
        """Cut RSEC's tree again. Unassigned cells stay unassigned."""
        key = self.keys.rsec or rsec.KEY
        assign = False if key in self.data.obs and self.data.obs[key].isna().any() else None
        self.workspace.run_step(
            format_call("sam.tl.rsec_merge", self.name, cutoff=cutoff, level=level, assign=assign, key=self.keys.rsec)
        )
        self._refresh_display(color=key, is_gene=False)
        self.plot("merge_tree")

    def find_lineages(self, groupby: str, start: str) -> None:
        """Run Slingshot from a root cluster, and colour by pseudotime."""
        self._run_slingshot(groupby, start=start)

    def find_lineages_from_selection(self) -> None:
        """Run Slingshot without clusters, from the selected cell; of several, the one nearest to their median."""
        self._require_selection(1, n_left=1)
        cells = np.flatnonzero(self.selection)
        points = np.nan_to_num(self.picture.points[cells])
        index = int(cells[np.square(points - np.median(points, axis=0)).sum(axis=1).argmin()])
        names = self.data.obs_names
        self._run_slingshot(root_cell=str(names[index]) if names.is_unique else index)
        self.select_cells([])

    def _run_slingshot(self, *arguments: str, **root: str | int) -> None:
        key = self.keys.slingshot
        self.workspace.run_step(
            format_call("sam.tl.slingshot", self.name, *arguments, use_rep=self._use_rep, **root, key_added=key)
        )
        self._refresh_display(color=slingshot.get_pseudotime_key(key or slingshot.KEY), is_gene=False, curves=True)

    def show_trends(self, gene: str | None = None, test: str = "association") -> None:
        """Draw one gene along the lineages, or rank the highest-weighted genes by a test and draw the best."""
        if not self.has_lineages:
            raise ValueError("There are no lineages yet. Pick a root, and find them first.")
        plot_line = "figure = sam.pl.gene_trends(scratch, n_genes=4, return_fig=True)"
        if gene is not None:
            fit_line = format_call("sam.tl.fit_gam", "scratch", genes=[gene], slingshot_key=self.keys.slingshot)
            self._create_report(fit_line, plot_line)
            return
        genes: str | None = "highly_variable" if "highly_variable" in self.data.var else None
        if self.has_fit:
            top_genes = format_call("sam.get.gene_weights", self.name, n_genes=_N_TREND_GENES, key=self.keys.sam)
            genes = Code(f"{top_genes}['names']")
        self.workspace.run_step(
            format_call("sam.tl.fit_gam", self.name, genes=genes, slingshot_key=self.keys.slingshot),
            format_call("sam.tl.lineage_genes", self.name, test),
        )
        self._refresh_display()
        self._create_report(plot_line)

    @property
    def ranking(self) -> pd.DataFrame | None:
        """The latest stored test of genes along the lineages, if it still applies."""
        try:
            return lineage_genes(self.data) if self.has_lineages else None
        except ValueError:
            return None

    def export_table(self, name: Literal["markers", "gene_weights", "lineage_genes"]) -> bytes:
        """Return a whole table of genes as CSV."""
        if name == "gene_weights":
            table = gene_weights(self.data, key=self.keys.sam)
        else:
            table = self.ranking if name == "lineage_genes" else self.markers and self.markers.table
        if table is None:
            raise ValueError(f"There is no table of {name.replace('_', ' ')} to export.")
        return table.to_csv(index=False).encode()

    @property
    def procedures(self) -> pd.DataFrame:
        """The ``score`` of each procedure that scone tried, best first, and whether it is ``confounded``."""
        scores = results.get_section(self.data, self.keys.scone or SCONE, "scores")
        return (pd.DataFrame() if scores is None else scores).reindex(columns=["score", "confounded"], fill_value=False)

    def rank_procedures(self, bio_key: str | None = None, batch_key: str | None = None) -> None:
        """Run scone."""
        options = {"bio_key": bio_key, "batch_key": batch_key, "key_added": self.keys.scone}
        self.workspace.run_step(format_call("sam.pp.scone", self.name, **options))
        self._refresh_display()
        self.plot("scone_ranking")

    def use_procedure(self, procedure: str, *, umap: bool | None = None, **settings: Any) -> None:
        """Normalise by one of scone's procedures, and run SAM on the result."""
        lines, basis = self._format_refit(
            self.name, self.data.n_obs, umap, settings | {"layer": self.keys.scone or SCONE}
        )
        self.workspace.run_step(format_call("sam.pp.scone_apply", self.name, procedure, key=self.keys.scone), *lines)
        self._refresh_display(basis=basis, curves=False)

    def plot(self, function: Literal["merge_tree", "scone_ranking", "scone_biplot"]) -> None:
        """Draw one of the package's figures."""
        _anndata.check_option("function", function, ("merge_tree", "scone_ranking", "scone_biplot"))
        key = self.keys.rsec if function == "merge_tree" else self.keys.scone
        self._create_report("figure = " + format_call(f"sam.pl.{function}", "scratch", key=key, return_fig=True))

    def save_label(self, column: str, label: str, *, overwrite: bool = False) -> None:
        """Label the selected cells in ``adata.obs[column]``."""
        self._require_selection(1, n_left=0)
        self.workspace.save_label(self.selection, column.strip(), label.strip(), overwrite=overwrite)
        self.show(color=column.strip(), is_gene=False)

    def save_column(self, column: str, *, overwrite: bool = False) -> None:
        """Write the column that colours the cells as ``adata.obs[column]``."""
        if self.display.is_gene or self.display.color is None:
            raise ValueError("Colour the cells by the column that you want to save.")
        self.workspace.save_column(self.display.color, column.strip(), overwrite=overwrite)
        self.show(color=column.strip())

    def _require_selection(self, min_cells: int, n_left: int) -> None:
        count = int(self.selection.sum())
        if count < min_cells:
            raise ValueError(f"Lasso at least {min_cells} of the cells first; {count} are selected.")
        if count > self.data.n_obs - n_left:
            raise ValueError("All cells are selected. Lasso only some of them.")

    @property
    def _use_rep(self) -> str | None:
        """SAM's embedding, where a step would not find it by itself."""
        return self.keys.sam and SamKeys.from_key(self.keys.sam).embedding

    def _format_refit(
        self, name: str, n_cells: int, umap: bool | None, settings: dict[str, Any]
    ) -> tuple[list[str], str]:
        lines = [fit_settings.format_sam_call(self.data, self.keys.sam, name, settings)]
        if 10 <= n_cells <= MAX_UMAP_CELLS if umap is None else umap:
            return [*lines, fit_settings.format_umap_call(name, n_cells, self.keys.sam)], "X_umap"
        return lines, SamKeys.from_key(self.keys.sam).embedding

    def _refresh_display(self, **changes: Any) -> None:
        """Update the picture after a step, keeping the display options that still apply."""
        if len(self.selection) != self.data.n_obs:
            self.select_cells([])
        self.markers = self.report = None
        display, bases = replace(self.display, **changes), picture.list_embeddings(self.data)
        if display.basis not in bases:
            display = replace(display, basis=bases[0])
        if max(display.dimensions) >= self.data.obsm[display.basis].shape[1] or display.basis != self.display.basis:
            display = replace(display, dimensions=changes.get("dimensions", (0, 1)))
        if not display.is_gene and display.color not in self.data.obs:
            display = replace(display, color=next(iter(picture.list_label_columns(self.data)), None))
        try:
            self.show(**vars(display))
        except BaseException:
            # The step is done, so its cells must be on display even if they cannot have these colours.
            self.show(**vars(DisplayOptions(display.basis)))
            raise

    def _create_report(self, *lines: str) -> None:
        earlier, image = set(plt.get_fignums()), io.BytesIO()
        try:
            with plt.ioff():
                variables, code = self.workspace.run_on_scratch(*lines)
                variables["figure"].savefig(image, format="png", dpi=90, facecolor="white")
        finally:
            for number in set(plt.get_fignums()) - earlier:
                plt.close(number)
        self.report = Report(code, figure=image.getvalue())
