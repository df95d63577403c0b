"""Following the clusters of a stored result through renaming, and noticing that cells were regrouped."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .annotations import Labels
from .checksums import hash_values, match_rows
from .clusters import read_clusters
from .validation import format_first_values

if TYPE_CHECKING:
    from anndata import AnnData


@dataclass(frozen=True)
class LabelMatch:
    """Stored labels as they are now. ``names`` and ``present`` follow ``stored_names``, which ``codes`` index."""

    stored_names: list[str]
    names: list[str]
    #: For each current cell; -1 if it has none of the stored labels.
    codes: np.ndarray

    @property
    def renamed(self) -> dict[str, str]:
        """The current name of each stored name."""
        return dict(zip(self.stored_names, self.names, strict=True))

    @property
    def present(self) -> np.ndarray:
        """Whether each label still has cells."""
        return np.bincount(self.codes[self.codes >= 0], minlength=len(self.names)) > 0


def fingerprint_labels(adata: AnnData, labels: Labels) -> dict[str, np.ndarray]:
    """Which cell has which label, in a form for ``uns``."""
    codes = labels.codes.astype(np.min_scalar_type(-len(labels.names) - 1))
    return {"names": np.array(labels.names, object), "codes": codes, "cells": hash_values(adata.obs_names)}


def match_labels(
    adata: AnnData, fingerprint: Mapping[str, Any] | None, *, key: str, names: Sequence[str], call: str
) -> LabelMatch:
    """Find the stored ``names`` in ``obs[key]`` by the cells that had them. Raise if those cells were regrouped.

    Cells that were dropped, or are or were unassigned, are ignored. Without a ``fingerprint``, labels match by name.
    """
    names = [str(name) for name in names]
    if key not in adata.obs:
        return LabelMatch(names, names, np.full(adata.n_obs, -1))
    labels = read_clusters(adata, key)
    renamed = _match_cells(adata, fingerprint, labels, call) if fingerprint and "cells" in fingerprint else None
    if renamed is None:
        renamed = {name: name for name in names if name in labels.names}
    # A label that has lost its cells keeps its name, unless another has taken it.
    current = [renamed.get(name, f"{name} (dropped)" if name in labels.names else name) for name in names]
    indices = {name: index for index, name in enumerate(current)}
    return LabelMatch(names, current, np.array([*(indices.get(name, -1) for name in labels.names), -1])[labels.codes])


def _match_cells(adata: AnnData, fingerprint: Mapping[str, Any], labels: Labels, call: str) -> dict[str, str] | None:
    """The current name of each stored label that still has cells; ``None`` if no cell can be identified."""
    stored_rows, rows = match_rows(np.asarray(fingerprint["cells"]), adata.obs_names)
    if not len(rows):
        return None
    stored_codes, codes = np.asarray(fingerprint["codes"], np.int64)[stored_rows], labels.codes[rows]
    pairs = np.unique((stored_codes * len(labels.names) + codes)[(stored_codes >= 0) & (codes >= 0)])
    old, new = np.divmod(pairs, max(len(labels.names), 1))
    stored_names = np.array([str(name) for name in fingerprint["names"]], object)
    is_regrouped = (np.bincount(old)[old] > 1) | (np.bincount(new)[new] > 1)
    if is_regrouped.any():
        regrouped = format_first_values(stored_names[np.unique(old[is_regrouped])])
        raise ValueError(
            f"The stored result is stale: the clusters {regrouped} of adata.obs[{labels.key!r}] "
            f"have been split, merged or reassigned since. Run `{call}` again."
        )
    return {stored_names[stored]: labels.names[code] for stored, code in zip(old, new, strict=True)}
