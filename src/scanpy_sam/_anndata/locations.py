"""Where an object keeps expression matrices, and which to try when ``X`` will not do."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._matrix.stored import READ_ERRORS, build_read_error
from .lazy import load_value
from .provenance import Source, get_source
from .validation import format_first_values

#: Layers with other names, such as "spliced" or "ambient", hold counts of something else.
_COUNT_NAME = re.compile(r"count|raw|umi", re.I)
#: Seurat's, Bioconductor's and common notebooks' names for normalised values.
_NORMALIZED_NAME = re.compile(r"^data$|log|norm|[ct]pm", re.I)


@dataclass(frozen=True)
class Location:
    """A layer, ``X`` or ``raw.X``."""

    layer: str | None = None
    raw: bool = False

    @classmethod
    def from_source(cls, source: Source) -> Location:
        """The matrix that an output was computed from."""
        return cls(source.layer, source.raw)

    def __str__(self) -> str:
        return "adata.raw.X" if self.raw else "adata.X" if self.layer is None else f"adata.layers[{self.layer!r}]"

    def get_array(self, adata: AnnData) -> Any:
        """The stored array; ``None`` if there is none."""
        try:
            if self.raw:
                return None if adata.raw is None else adata.raw.X
            return adata.X if self.layer is None else adata.layers.get(self.layer)
        except READ_ERRORS as error:
            if isinstance(error, KeyError) and "doesn't exist" in str(error):  # a backed file without X
                return None
            raise build_read_error(str(self), error) from error

    def is_available(self, adata: AnnData) -> bool:
        """Whether there is a matrix here, with all genes of ``adata``."""
        return self.get_array(adata) is not None and (not self.raw or find_raw_columns(adata) is not None)


def list_layers(adata: AnnData) -> list[str]:
    """The names of the layers, without the ``None`` under which anndata 0.13 lists ``X``."""
    return [key for key in adata.layers if key is not None]


def check_layer_exists(adata: AnnData, layer: Any) -> None:
    """Raise unless ``layer`` is ``None`` or names a layer."""
    if layer is not None and not (isinstance(layer, str) and layer in list_layers(adata)):
        raise ValueError(
            f"adata.layers[{layer!r}] is missing. "
            f"Pass layer=None for X, or one of: {format_first_values(list_layers(adata))}."
        )


def is_named_as_counts(layer: str | None) -> bool:
    """Whether the name of a layer says that it holds counts that are not normalised."""
    return bool(layer and _COUNT_NAME.search(layer) and not _NORMALIZED_NAME.search(layer))


def find_raw_columns(adata: AnnData) -> np.ndarray | None:
    """The column of ``raw`` for each gene of ``adata``; ``None`` if one is missing or ambiguous."""
    names = adata.raw.var_names
    if (
        len(names) == adata.n_vars
        and ((names == adata.var_names) | ~adata.var_names.isin(names) | names.duplicated()).all()
    ):
        return np.arange(len(names))  # the same genes, of which some may have been renamed since
    if "_index" in adata.raw.var and not adata.var_names.isin(names).all():  # as SeuratDisk writes it
        names = pd.Index(adata.raw.var["_index"])
    unique = np.flatnonzero(~names.duplicated(keep=False))
    indices = names[unique].get_indexer(adata.var_names)
    return None if (indices < 0).any() else unique[indices]


def read_raw(adata: AnnData) -> AnnData:
    """``adata.raw`` with all its genes as an object that shares its matrix."""
    uns = {key: adata.uns[key] for key in {"log1p"} & set(adata.uns)}
    return AnnData(adata.raw.X, var=load_value(adata.raw.var), uns=uns)


def list_count_locations(adata: AnnData, first: Location) -> list[list[Location]]:
    """Where to look for counts, by priority. A group serves only if exactly one of its members holds counts."""
    ancestors = [first]
    while (source := get_source(adata, "layers", ancestors[-1].layer)) and Location.from_source(
        source
    ) not in ancestors:
        ancestors.append(Location.from_source(source))
    named = [Location(key) for key in list_layers(adata) if key != "counts" and _COUNT_NAME.search(key)]
    return [*([location] for location in (*ancestors[1:], Location(), Location("counts"))), named, [Location(raw=True)]]


def list_substitutes(adata: AnnData) -> list[list[Location]]:
    """Where to look for expression if ``X`` is scaled or absent, as in :func:`list_count_locations`."""
    # What this package derived, such as weights or residuals, is read only when it is named.
    layers = [key for key in list_layers(adata) if get_source(adata, "layers", key) is None]
    groups = [
        [Location(raw=True)],
        [Location("counts")],
        [Location(key) for key in layers if is_named_as_counts(key)],
        [Location(key) for key in layers if _NORMALIZED_NAME.search(key)],
    ]
    only_layer = [Location(key) for key in layers] if len(layers) == 1 and Location().get_array(adata) is None else []
    return [*groups, only_layer]
