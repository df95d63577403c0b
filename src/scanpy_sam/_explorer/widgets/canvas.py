"""The WebGL plot."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anywidget
import jscatter
import numpy as np
import traitlets
from matplotlib.colors import to_rgba

if TYPE_CHECKING:
    from ..drawing import Picture

_FILL, _OFF_SCREEN = 0.94, 1e4
#: A picture that is not acknowledged in this many seconds is sent again, at most ``_MAX_RETRIES`` times.
_ACKNOWLEDGEMENT_TIMEOUT, _MAX_RETRIES = 10, 3


class Bridge(anywidget.AnyWidget):
    """The kernel side of ``bridge.js``. ``drawn`` is the number of the last picture drawn, or -1 before the first."""

    _css = Path(__file__).with_name("style.css").read_text("utf-8")
    _esm = Path(__file__).with_name("bridge.js").read_text("utf-8")
    sent = traitlets.Int(0).tag(sync=True)
    drawn = traitlets.Int(-1).tag(sync=True)
    model_ids = traitlets.List(traitlets.Unicode()).tag(sync=True)

    def download_file(self, filename: str, content: bytes) -> None:
        """Have the browser save ``content``."""
        self.send({"filename": filename}, [content])


class Canvas:
    """A jupyter-scatter plot, which is sent one picture at a time.

    It drops points that arrive while it is drawing, and would then show one gene under another's name. So a picture
    waits for the acknowledgement of the one before, and is replaced if a newer one comes meanwhile.
    """

    def __init__(self, picture: Picture, height: int, on_select: Callable[[np.ndarray], None]) -> None:
        # Two stand-in points set up the widget. Filling its arrays directly spares Scatter's loops over all cells.
        scatter = jscatter.Scatter(
            x=np.array([-1.0, 1.0]), y=np.array([-1.0, 1.0]), color_by=np.array([0.0, 1.0]), height=height
        )
        scatter.axes(False).mouse("lasso")
        self.plot = scatter.show(["pan_zoom", "lasso", "lasso_type", "divider", "download", "reset"])
        self.plot.opacity, self.plot.opacity_by, self.plot.opacity_unselected = 1.0, None, 0.25
        self.plot.lasso_on_long_press = False
        self.plot.regl_scatterplot_options = {"pointOutlineWidth": 0, "pointSizeSelected": 1}
        bridge_id = uuid.uuid4().hex  # in the initial state, since a later update could be lost
        self.bridge = Bridge(model_id=bridge_id, model_ids=[bridge_id, self.plot.model_id])
        self.bridge.on_msg(lambda *_: self._send_pending(n_retries=1))
        self._on_select = on_select
        self._sent, self._pending, self._selection = picture, picture, np.empty(0, np.uint32)
        #: Whether the browser may still be showing other cells, so that its selections mean nothing here.
        self._outdated = False
        self._send_picture(picture, moved=True)
        self.plot.observe(self._on_selection, "selection")
        self.bridge.observe(self._on_acknowledgement, "drawn")

    def show_picture(self, picture: Picture, selection: np.ndarray) -> None:
        """Draw a picture, and mark the selected cells, as soon as the browser is ready."""
        self._outdated |= len(picture.points) != len(self._sent.points)
        self._pending, self._selection = picture, np.flatnonzero(selection).astype(np.uint32)
        if self.bridge.drawn == self.bridge.sent:
            self._send_pending()

    def _on_acknowledgement(self, _: Any) -> None:
        if self.bridge.drawn == self.bridge.sent:
            self._outdated = len(self._pending.points) != len(self._sent.points)
            self._send_pending()

    def _send_pending(self, n_retries: int = 0) -> None:
        if n_retries or self._pending is not self._sent:
            moved = not np.array_equal(self._pending.points, self._sent.points, equal_nan=True)
            self._send_picture(self._pending, moved=moved or n_retries > 0)
            if n_retries:  # traits that have not changed since the lost message are not sent by assignment
                self.plot.send_state([key for key in self.plot.keys if not key.startswith("_")])
            if moved:
                self.plot.reset_view()
            self.bridge.sent += 1
            with suppress(RuntimeError):  # outside a kernel there is no event loop, and no browser
                loop = asyncio.get_running_loop()
                loop.call_later(_ACKNOWLEDGEMENT_TIMEOUT, self._on_timeout, self.bridge.sent, n_retries)
        elif not np.array_equal(self._get_browser_selection(), self._selection):
            self.plot.selection = self._selection

    def _on_timeout(self, picture_number: int, n_retries: int) -> None:
        if self.bridge.drawn < picture_number == self.bridge.sent and n_retries < _MAX_RETRIES:
            self._send_pending(n_retries + 1)

    def _get_browser_selection(self) -> np.ndarray:
        return np.sort(np.ravel([] if self.plot.selection is None else self.plot.selection)).astype(np.uint32)

    def _on_selection(self, _: Any) -> None:
        if not self._outdated and not np.array_equal(self._get_browser_selection(), self._selection):
            self._on_select(self._get_browser_selection())

    def _send_picture(self, picture: Picture, *, moved: bool) -> None:
        points = np.zeros((len(picture.points), 4), np.float32)
        points[:, :2] = np.nan_to_num(_FILL * picture.points, nan=_OFF_SCREEN)
        points[:, 2] = picture.coloring.codes  # the plot reads whole numbers as positions in the palette
        palette = [list(to_rgba(color)) for color in picture.coloring.palette]
        with self.plot.hold_sync():
            self.plot.non_spatial_points_update = not moved
            self.plot.transition_points = False
            self.plot.size = float(np.clip(200 / np.sqrt(len(points)), 1.5, 7))
            self.plot.color = palette * 2 if len(palette) == 1 else palette
            self.plot.points = points
            self.plot.annotations = [
                jscatter.Line((_FILL * curve.points).tolist(), line_color=color, line_width=width)
                for curve in picture.curves
                for color, width in (("black", 6), (curve.color, 3))
            ]
        self._sent = picture
