"""The whole widget, and the one path from a control to the session and back."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import ipywidgets as w
import numpy as np

from ... import _anndata
from ..workspace import UnsavedResultsError
from .canvas import Canvas
from .panels import PANELS
from .parts import render_code, render_legend, render_text

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData

    from ..results import Keys
    from ..session import Session

Control = TypeVar("Control", bound=w.Widget)
_ERROR = "var(--jp-error-color1, #b00020)"


class Explorer(w.VBox):
    """What :func:`~scanpy_sam.pl.explore` returns."""

    def __init__(self, session: Session, height: int) -> None:
        super().__init__()
        self.session, self._syncing = session, False
        self._shown: tuple[AnnData, Keys] | None = None
        self.canvas = Canvas(session.picture, height, self._on_lasso)
        self.panels: dict[str, Any] = {panel.__name__: panel(self) for panel in PANELS}
        self.tabs = w.Tab(list(self.panels.values()), titles=[panel.title for panel in self.panels.values()])
        self.tabs.layout = w.Layout(width="410px", flex="0 0 auto")
        self.breadcrumb, self.legend = w.HTML().add_class("sam-breadcrumb"), w.HTML().add_class("sam-legend")
        self.status = w.HTML(layout=w.Layout(min_height="24px")).add_class("sam-status")
        self.back, self.undo = (
            self.create_button("Back", session.leave_subset),
            self.create_button("Undo", session.undo_step),
        )
        self.discard = self.create_button("Discard and go back", lambda: session.leave_subset(discard=True))
        self.discard.layout.flex, self.discard.layout.display, self.discard.disabled = "0 0 auto", "none", True
        self.back.layout.flex = self.undo.layout.flex = "0 0 70px"
        self.figure = w.Image(format="png", layout=w.Layout(max_width="100%", align_self="flex-start", flex="none"))
        self.script = w.HTML().add_class("sam-code")
        plot = w.VBox([self.canvas.plot, self.legend], layout=w.Layout(flex="1 1 400px", min_width="0"))
        self.children = [
            w.HBox([self.back, self.undo, self.breadcrumb, self.discard], layout=w.Layout(align_items="center")),
            w.HBox([plot, self.tabs], layout=w.Layout(flex_flow="row wrap")),
            self.status,
            w.VBox([self.figure.add_class("sam-figure")], layout=w.Layout(max_height="520px", overflow="auto")),
            w.Accordion([self.script], titles=["Code"], selected_index=0),
            self.canvas.bridge,
        ]
        self.add_class("sam-explorer")
        self.sync_controls(self._update)

    def __repr__(self) -> str:
        return f"<Explorer of {self.session.data.n_obs:,} cells; it shows in a running notebook>"

    @property
    def code(self) -> str:
        """A script that reproduces the work so far from ``adata``."""
        return self.session.code

    @property
    def selection(self) -> pd.Index:
        """The names of the selected cells."""
        return self.session.data.obs_names[self.session.selection]

    @selection.setter
    def selection(self, cells: Any) -> None:
        self.session.select_cells(cells)
        self._on_lasso(self.session.selection)

    def to_adata(self) -> AnnData:
        """A copy of the cells on display, with their results."""
        return self.session.to_adata()

    def get_sam_options(self) -> dict[str, Any]:
        """The options in the SAM tab."""
        return self.panels["Sam"].get_sam_options()

    def create_button(self, label: str, action: Callable[[], str | None]) -> w.Button:
        """A button that runs an action."""
        button = w.Button(description=label, layout=w.Layout(width="auto", flex="1 0 auto"))
        # The second click of a double click arrives after the first has disabled the button.
        button.on_click(lambda _: None if button.disabled else self.run_action(action))
        return button

    def download_file(self, filename: str, content: bytes) -> None:
        """Have the browser save ``content``."""
        self.canvas.bridge.download_file(filename, content)

    def bind_action(self, control: Control, action: Callable[[Any], str | None]) -> Control:
        """Run an action on each value that the user gives a control."""
        control.observe(lambda change: None if self._syncing else self.run_action(lambda: action(change.new)), "value")
        return control

    def run_action(self, action: Callable[[], str | None]) -> None:
        """Run an action, and show the new state with whatever it had to say."""
        self.status.value, failure, offers_discard = render_text("Working…"), "", False
        with _collect_messages() as messages:
            try:
                messages.extend(filter(None, [action()]))
            except KeyboardInterrupt:
                failure = "Interrupted."
            except Exception as error:  # a notebook hides what a widget's callback raises
                failure = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
                offers_discard = isinstance(error, UnsavedResultsError)
        self.discard.disabled, self.discard.layout.display = not offers_discard, None if offers_discard else "none"
        self.sync_controls(self._update)
        self.status.value = (render_text(failure, color=_ERROR) if failure else "") + render_text(
            *dict.fromkeys(messages)
        )

    def sync_controls(self, update: Callable[[], None]) -> None:
        """Change controls without setting off their actions."""
        self._syncing = True
        try:
            update()
        finally:
            self._syncing = False

    def _on_lasso(self, cells: np.ndarray) -> None:
        def select_cells() -> None:
            self.session.select_cells(cells)
            if 1 < self.session.selection.sum() < self.session.data.n_obs:
                self.tabs.selected_index = list(self.panels).index("Selection")
                self.sync_controls(self.panels["Selection"].update)
                self.session.find_markers()

        self.run_action(select_cells)

    def _update(self) -> None:
        session, levels = self.session, self.session.workspace.levels
        self.canvas.show_picture(session.picture, session.selection)
        self.legend.value = render_legend(session.picture.coloring)
        self.breadcrumb.value = render_text(" › ".join(f"{level.data.n_obs:,} cells" for level in levels))
        self.back.disabled, self.undo.disabled = len(levels) == 1, not session.workspace.history
        for panel in self.panels.values():
            if not self._shown or session.data is not self._shown[0] or session.keys != self._shown[1]:
                panel.reload_options()
            panel.update()
        self._shown = session.data, session.keys
        self.figure.layout.display = "block" if session.report else "none"
        if session.report:
            self.figure.value = session.report.figure
        self.script.value = render_code(session.code)


@contextmanager
def _collect_messages() -> Iterator[list[str]]:
    """Collect the package's log messages and the warnings meant for users."""
    messages: list[str] = []

    def collect_record(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    _anndata.logger.addFilter(collect_record)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            yield messages
    finally:
        _anndata.logger.removeFilter(collect_record)
    messages += [str(warning.message) for warning in caught if issubclass(warning.category, UserWarning)]
