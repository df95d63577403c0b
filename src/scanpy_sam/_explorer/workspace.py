"""The working copies, their script, and the only code that writes to the user's object."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from .._anndata import PROVENANCE_KEY
from .copies import SlotKey, copy_shallow, find_changed_keys, is_in_memory, list_entries
from .script import format_literal, format_selection, run_lines
from .stale import list_stale_keys

if TYPE_CHECKING:
    from anndata import AnnData

_MAX_UNDO_STEPS = 10


class UnsavedResultsError(ValueError):
    """Leaving a subset would discard results."""


@dataclass(frozen=True)
class Level:
    """All cells, or a subset of the level before."""

    #: Its variable in the script.
    name: str
    data: AnnData
    #: Positions in the user's object; in a subset, the script's ``<name>_rows``.
    rows: np.ndarray
    unsaved: frozenset[SlotKey] = field(default_factory=frozenset)


class Workspace:
    """Steps run on a fork of the last level, which replaces it if they succeed. So a failure changes nothing."""

    def __init__(self, adata: AnnData) -> None:
        self.adata = adata
        data = copy_shallow(adata)
        for key, graph in list(data.obsp.items()):
            data.obsp[key] = graph.copy()  # graph libraries sort and prune these in place
        self.levels: tuple[Level, ...] = (Level("view", data, np.arange(adata.n_obs)),)
        self.lines: tuple[str, ...] = (f"view = adata.{'to_memory' if adata.isbacked else 'copy'}()",)
        self.history: deque[tuple[tuple[Level, ...], tuple[str, ...]]] = deque(maxlen=_MAX_UNDO_STEPS)
        self._provenance = _list_provenance(adata)

    @property
    def level(self) -> Level:
        """The one on display."""
        return self.levels[-1]

    def run_step(self, *lines: str) -> None:
        """Run lines that change the level on display."""
        data = copy_shallow(self.level.data)
        before = list_entries(data)
        run_lines(lines, {self.level.name: data})
        deletions = _delete_stale_results(data, self.level.name, find_changed_keys(before, list_entries(data)))
        unsaved = self.level.unsaved | find_changed_keys(before, list_entries(data))
        self._push_state((*self.levels[:-1], replace(self.level, data=data, unsaved=unsaved)), [*lines, *deletions])

    def run_on_scratch(self, *lines: str) -> tuple[dict[str, Any], list[str]]:
        """Run lines on ``scratch``, a copy that is then dropped. Return their variables and their whole code."""
        variables = run_lines(lines, {"scratch": copy_shallow(self.level.data)})
        return variables, [f"scratch = {self.level.name}.copy()", *lines]

    @property
    def next_name(self) -> str:
        """The variable of the next subset."""
        return f"subset{len(self.levels)}"

    def enter_subset(self, mask: np.ndarray, *lines: str) -> None:
        """Make a level of some cells, and run lines on it."""
        parent, name = self.level, self.next_name
        lines = (
            format_selection(parent.name, mask),
            f"{name} = {parent.name}[cells].{'copy' if is_in_memory(parent.data) else 'to_memory'}()",
            f"{name}_rows = {'np.flatnonzero(cells)' if len(self.levels) == 1 else f'{parent.name}_rows[cells]'}",
            *lines,
        )
        variables = run_lines(lines, self._get_variables())
        level = Level(name, variables[name], variables[f"{name}_rows"])
        self._push_state((*self.levels, level), [*lines, *_delete_stale_results(level.data, name, None)])

    def leave_subset(self, *, discard: bool) -> None:
        """Leave the subset, unless that would lose results and ``discard`` is false."""
        if len(self.levels) == 1:
            raise ValueError("All cells are on display already.")
        unsaved = [f"{slot}[{key!r}]" for slot, key in sorted(self.level.unsaved - {("uns", PROVENANCE_KEY)})]
        if unsaved and not discard:
            raise UnsavedResultsError(
                f"Going back would discard this subset's {', '.join(unsaved)}. "
                "Save a column, take `explorer.to_adata()`, or press Discard and go back."
            )
        self._push_state(self.levels[:-1], [f"# Back to {self.levels[-2].name}"])

    def undo_step(self) -> None:
        """Take back the last step."""
        if not self.history:
            raise ValueError("There is nothing to undo. Saving cannot be undone.")
        self.levels, self.lines = self.history.pop()

    def save_label(self, mask: np.ndarray, column: str, label: str, *, overwrite: bool) -> None:
        """Give some cells a label in ``adata.obs[column]``. Other cells keep theirs."""
        self._check_column(column)
        if not label:
            raise ValueError("Type a label for the selected cells.")
        if any(("obs", column) in level.unsaved for level in self.levels):
            raise ValueError(f"{column!r} holds a result that is not saved. Save it first, or name another column.")
        if column in self.adata.obs:
            old = pd.Categorical(self.adata.obs[column])
            if not all(isinstance(category, str) for category in old.categories):
                raise ValueError(f"adata.obs[{column!r}] does not hold text labels. Name another column.")
            chosen = old[self.level.rows[mask]]
            if not overwrite and (taken := np.count_nonzero(chosen.notna() & (chosen != label))):
                raise ValueError(
                    f"{taken:,} of these cells have another label in adata.obs[{column!r}]. "
                    "Name another column, or tick Overwrite."
                )
            start = f"pd.Categorical(adata.obs[{format_literal(column)}])"
            start += ".copy()" if label in old.categories else f".add_categories([{format_literal(label)}])"
        else:
            start = f"pd.Categorical([None] * adata.n_obs, categories=[{format_literal(label)}])"
        rows = "cells" if len(self.levels) == 1 else f"{self.level.name}_rows[cells]"
        lines = [
            format_selection(self.level.name, mask),
            f"labels = {start}",
            f"labels[{rows}] = {format_literal(label)}",
        ]
        self._save_column(column, lines)

    def save_column(self, source: str, column: str, *, overwrite: bool) -> None:
        """Write a column of the level on display as ``adata.obs[column]``, with missing values for other cells."""
        self._check_column(column)
        values, name = self.level.data.obs[source], self.level.name
        code = f"{name}.obs[{format_literal(source)}]"
        if len(self.levels) > 1:
            # With missing values, Booleans and plain text would become objects, which files cannot hold.
            code += "" if pd.api.types.is_any_real_numeric_dtype(values) else ".astype('category')"
            code += f".set_axis({name}_rows).reindex(range(adata.n_obs))"
        line = f"labels = {code}.array"
        if not overwrite:
            labels = run_lines([line], self._get_variables())["labels"]
            for data, rows in [(self.adata, slice(None)), *((level.data, level.rows) for level in self.levels)]:
                if column in data.obs and not _has_same_values(data.obs[column].array, labels[rows]):
                    raise ValueError(f"The column {column!r} exists. Name another, or tick Overwrite.")
        self._save_column(column, [line])

    def list_unsaved(self) -> dict[SlotKey, str]:
        """What saving the results for all cells would do to each slot key: add, replace or remove it."""
        level, effects = self.levels[0], {}
        for slot, key in sorted(level.unsaved - {("uns", PROVENANCE_KEY)}):
            is_in_adata, is_in_copy = key in getattr(self.adata, slot), key in getattr(level.data, slot)
            if is_in_adata or is_in_copy:
                effects[slot, key] = "add" if not is_in_adata else "replace" if is_in_copy else "remove"
        return effects

    def save_results(self, *, overwrite: bool) -> None:
        """Write the results for all cells to ``adata``."""
        self._check_target()
        effects, top = self.list_unsaved(), self.levels[0]
        if len(self.levels) > 1:
            raise ValueError("A subset's results do not fit adata. Save a column, or take `explorer.to_adata()`.")
        if not effects:
            raise ValueError("There are no new results to save.")
        if _list_provenance(self.adata) != self._provenance:
            raise ValueError(
                "adata has gained other results since this explorer opened, and saving would mix the two. "
                "Take these with `explorer.to_adata()`, or run the explorer's code."
            )
        lost = [f"{slot}[{key!r}]" for (slot, key), effect in effects.items() if effect != "add"]
        if lost and not overwrite:
            raise ValueError(f"Saving would replace {', '.join(lost)} in adata. Tick Overwrite to allow that.")
        if ("uns", PROVENANCE_KEY) in top.unsaved:
            effects["uns", PROVENANCE_KEY] = "replace"
        lines = []
        for (slot, key), effect in effects.items():
            slot_key, values = f"{slot}[{format_literal(key)}]", ".array" if slot in {"obs", "var"} else ""
            lines.append(
                f"del adata.{slot_key}" if effect == "remove" else f"adata.{slot_key} = view.{slot_key}{values}"
            )
        # The explorer goes on with a fork, so that later edits of adata.uns stay out of it.
        level = replace(top, data=copy_shallow(top.data), unsaved=frozenset())
        run_lines(lines, self._get_variables())
        self._push_state((level,), lines)
        self.history.clear()
        self._provenance = _list_provenance(self.adata)

    def _save_column(self, column: str, lines: list[str]) -> None:
        """Finish lines that make ``labels`` by storing it in every level and, last, in ``adata``."""
        slot_key = f"obs[{format_literal(column)}]"
        lines += [f"{level.name}.{slot_key} = labels[{level.name}_rows]" for level in self.levels[1:]]
        lines += [f"view.{slot_key} = labels.copy()", f"adata.{slot_key} = labels.copy()"]
        levels = [
            replace(old, data=copy_shallow(old.data), unsaved=old.unsaved - {("obs", column)}) for old in self.levels
        ]
        run_lines(lines, self._get_variables() | {level.name: level.data for level in levels})
        self._push_state(tuple(levels), lines)
        self.history.clear()

    def _check_column(self, column: str) -> None:
        self._check_target()
        if column in {"", ".", "_index", self.adata.obs_names.name} or "/" in column:
            raise ValueError(f"A column needs a name without '/', other than that of the index; got {column!r}.")

    def _check_target(self) -> None:
        if self.adata.is_view:
            raise ValueError(
                "adata is a view, such as adata[mask], so the object that it was taken from would get nothing. "
                "Take the results with `explorer.to_adata()`, or explore `subset = adata[mask].copy()`."
            )
        opened = self.levels[0].data
        for axis, names in (("cells", "obs_names"), ("genes", "var_names")):
            if not getattr(self.adata, names).equals(getattr(opened, names)):
                raise ValueError(
                    f"The {axis} of adata have changed since this explorer opened. Open a new one, "
                    "or take this one's results with `explorer.to_adata()`."
                )

    def _get_variables(self) -> dict[str, Any]:
        rows = {f"{level.name}_rows": level.rows for level in self.levels[1:]}
        return {"adata": self.adata} | {level.name: level.data for level in self.levels} | rows

    def _push_state(self, levels: tuple[Level, ...], lines: Sequence[str]) -> None:
        self.history.append((self.levels, self.lines))
        self.levels, self.lines = levels, (*self.lines, *lines)


def _has_same_values(old: Any, new: Any) -> bool:
    return bool(pd.Series(old).astype(object).equals(pd.Series(new).astype(object)))


def _delete_stale_results(data: AnnData, variable: str, changed: set[SlotKey] | None) -> list[str]:
    """Delete the results in ``data`` that ``changed`` outdates, and return the code that does so."""
    lines = [f"del {variable}.{slot}[{format_literal(key)}]" for slot, key in list_stale_keys(data, changed)]
    run_lines(lines, {variable: data})
    return lines


def _list_provenance(adata: AnnData) -> list[Any]:
    return np.asarray(adata.uns.get(PROVENANCE_KEY, {}).get("outputs", [])).tolist()
