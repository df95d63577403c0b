"""Finding the expression matrix, checking it, and reading it in the units that a method needs."""

from __future__ import annotations

import logging
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

from .._matrix import Matrix, Scan, Transform
from .checksums import is_in_memory
from .context import is_explicit, log_once, register_input
from .locations import Location, check_layer_exists, list_count_locations, list_layers, list_substitutes
from .provenance import Source
from .resolver import StoredMatrix, read_stored_matrix
from .validation import check_option, format_first_values, logger

if TYPE_CHECKING:
    from anndata import AnnData

Units = Literal["auto", "counts", "linear", "log"]
Need = Literal["log", "counts", "linear", "any"]
_ACCEPTED_UNITS = {
    "log": ("counts", "linear", "log"),
    "any": ("counts", "linear", "log"),
    "linear": ("counts", "linear"),
    "counts": ("counts",),
}


@dataclass(frozen=True)
class Expression:
    """A checked matrix. ``matrix`` yields the units asked for; ``source`` and ``scan`` describe what is stored."""

    matrix: Matrix
    source: Source
    scan: Scan

    @property
    def name(self) -> str:
        """The slot, for messages."""
        return str(Location.from_source(self.source))

    @property
    def base(self) -> float:
        """The base of the logarithms that ``matrix`` yields."""
        return self.source.base or math.e

    @property
    def library_sizes(self) -> np.ndarray:
        """Each cell's sum of stored values, over all RNA features."""
        return self.scan.totals

    def to_log2(self) -> Matrix:
        """``matrix``, which yields logarithms, read in base 2."""
        return self.matrix.with_transform(replace(self.matrix.transform, factor=math.log2(self.base)))

    def check_units_known(self) -> None:
        """Raise if the units could not be told."""
        if self.source.units == "ambiguous":
            raise ValueError(
                f"units='auto' cannot infer whether {self.name} is log-transformed (non-integer values, "
                f"max={self.scan.maximum:.3g}). Pass units='log', units='linear' or units='counts'."
            )
        if self.source.units == "scaled":
            raise ValueError(
                f"{self.name} is scaled or regressed, so it has lost its zeros and fold changes, and no unscaled "
                "matrix was found. Keep the counts in adata.layers['counts'] or adata.raw, or name their layer. "
                "To use these values as they are, negative ones included, pass units='log'."
            )

    def check_non_negative(self, hint: str) -> None:
        """Raise if any stored value is negative."""
        if self.scan.n_negative:
            raise ValueError(f"{self.name} has {self.scan.n_negative:,} negative values. {hint}")


def _search(
    adata: AnnData, groups: list[list[Location]], accepted: tuple[str, ...], dtype: DTypeLike, skip: Location
) -> StoredMatrix | None:
    """The matrix of the first group that has exactly one in ``accepted`` units."""
    visited = {skip}
    for group in groups:
        candidates = []
        for location in group:
            if location not in visited and location.is_available(adata):
                visited.add(location)
                with suppress(ValueError):  # the user did not ask for this matrix, so its faults only rule it out
                    candidates.append(read_stored_matrix(adata, location, "auto", dtype))
        candidates = [candidate for candidate in candidates if candidate.source.units in accepted]
        if len(candidates) == 1:
            return candidates[0]
    return None


def _choose_location(adata: AnnData, layer: str | None, inherit: Source | None) -> Location:
    check_layer_exists(adata, layer)
    if layer is not None or inherit is None or is_explicit("layer"):
        return Location(layer)
    if (location := Location.from_source(inherit)) == Location() or location.is_available(adata):
        return location
    logger.warning("%s, which the earlier step read, is missing, so adata.X is read.", location)
    return Location()


def _require_in_memory(adata: AnnData, location: Location) -> None:
    array = location.get_array(adata)
    if array is not None and not is_in_memory(array) and Matrix.from_array(array).storage in {"backed", "dask"}:
        raise ValueError(
            f"{location} is on disk or a Dask array, and this function needs it in memory. "
            "Load it, or a subset, with `adata = adata.to_memory()`."
        )


def _resolve_matrix(
    adata: AnnData, location: Location, units: Units, need: Need, dtype: DTypeLike, inherit: Source | None, search: bool
) -> tuple[StoredMatrix, str]:
    """The matrix to use, and why it is not the one at ``location``."""
    accepted = _ACCEPTED_UNITS[need]
    if search and location == Location() and location.get_array(adata) is None and 0 not in adata.shape:
        groups = list_substitutes(adata)
        if units != "auto":
            groups = [[only] for group in groups if len(group) == 1 for only in group if only.is_available(adata)]
        if units != "auto" and groups:
            return read_stored_matrix(adata, groups[0][0], units, dtype), "adata.X is None"
        if not (stored := _search(adata, groups, accepted, dtype, location)):
            raise ValueError(
                "adata.X is empty (None), and no other matrix can stand in for it. "
                f"Name one with layer=...; layers present: {format_first_values(list_layers(adata)) or 'none'}."
            )
        return stored, "adata.X is None"
    stored = read_stored_matrix(adata, location, units, dtype, inherit)
    if stored.source.units == "scaled" and location.layer is not None and need in {"log", "any"}:
        note = f"{location} is scaled or regressed, and is read as logarithms. Its fold changes and zeros mean little."
        return replace(stored, source=replace(stored.source, units="log"), notes=(*stored.notes, note)), ""
    if not search or units != "auto" or stored.source.units in accepted:
        return stored, ""
    if need in {"counts", "linear"}:
        substitute = _search(adata, list_count_locations(adata, location), ("counts",), dtype, location)
        reason = f"{location} does not hold counts"
    else:
        is_scaled = stored.source.units == "scaled"
        substitute = _search(adata, list_substitutes(adata), accepted, dtype, location) if is_scaled else None
        reason = f"{location} is scaled or regressed"
    return (substitute, reason) if substitute else (stored, "")


def compute_total_scaling(totals: np.ndarray, target: float | None = None) -> np.ndarray:
    """The factors that bring cells to a total of ``target``, by default the median. Empty cells get 0."""
    target = target or (float(np.median(totals[totals > 0])) if totals.any() else 1.0)
    return np.divide(target, totals, out=np.zeros_like(totals), where=totals > 0)


def apply_log_normalization(expression: Expression, target: Literal["median", "mean"] = "median") -> Expression:
    """Read counts or linear values scaled to the ``target`` library size and logged. Logarithms are unchanged."""
    if expression.source.units == "log":
        return expression
    totals = expression.library_sizes
    scale = compute_total_scaling(totals, totals[totals > 0].mean() if target == "mean" and totals.any() else None)
    logger.warning(
        "%s holds %s, so it is read normalised to the %s total, %.6g, and log-transformed. The matrix is not changed.",
        expression.name,
        "counts" if expression.source.units == "counts" else "linear values",
        target,
        (scale * totals).max(),
    )
    return replace(expression, matrix=expression.matrix.with_transform(Transform(scale, log=True)))


def read_expression(
    adata: AnnData,
    layer: str | None = None,
    units: Units = "auto",
    *,
    need: Need,
    inherit: Source | None = None,
    dtype: DTypeLike = np.float64,
    out_of_core: bool = False,
    search: bool = True,
) -> Expression:
    """Find a matrix, check it and resolve its units. Call it inside ``limit_threads``.

    Parameters
    ----------
    adata, layer, units
        The user's arguments.
    need
        ``"log"``: counts and linear values are normalised and logged as they are read. ``"counts"``: with no
        ``layer`` they are looked for, and anything else raises. ``"linear"``: the same, but CPM and the like
        pass too. ``"any"``: as stored; ``source.units`` may then be ``"ambiguous"`` or ``"scaled"``.
    inherit
        The source of the embedding or labels that the step uses; its layer is read when the user names none.
    dtype
        Of the blocks that the matrix yields.
    out_of_core
        Whether the caller can work with a backed or Dask matrix.
    search
        Whether ``raw`` or a layer may stand in for a matrix that is absent, scaled, or not in the units needed.
    """
    check_option("units", units, get_args(Units))
    location = _choose_location(adata, layer, inherit)
    if not out_of_core:
        _require_in_memory(adata, location)
    stored, reason = _resolve_matrix(adata, location, units, need, dtype, inherit, search and layer is None)
    expression, location = Expression(stored.matrix, stored.source, stored.scan), Location.from_source(stored.source)
    if not out_of_core:
        _require_in_memory(adata, location)
    if location.layer is not None:
        register_input(adata, "layers", location.layer)
    message = f"{reason}, so {location} is read" if reason else f"{location} is read"
    log_once(f"{message} (units: {stored.source.units}).", logging.WARNING if reason else logging.INFO)
    for note in stored.notes if expression.source.units in _ACCEPTED_UNITS[need] else ():
        log_once(note)
    if need == "any":
        return expression
    expression.check_units_known()
    if expression.source.units not in _ACCEPTED_UNITS[need]:
        held = "logarithms" if expression.source.units == "log" else "values that are not whole numbers"
        raise ValueError(
            f"This method needs counts, and {expression.name} holds {held}. "
            "Name the layer of raw counts with layer=..., or pass units='counts' if these are counts after all."
        )
    if expression.source.units == "log":
        return expression
    expression.check_non_negative(
        "Counts and linear values cannot be negative; for corrected logarithms pass units='log'."
    )
    return apply_log_normalization(expression) if need == "log" else expression
