"""Labels, covariates and gene lists, as users really keep them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from pandas.api import types

from .arguments import align_to_axis
from .context import register_input
from .embedding import read_embedding
from .validation import format_first_values, logger

Axis = Literal["obs", "var"]
_AXIS_NAMES = {"obs": "cells", "var": "genes"}
#: The columns of ``var`` in which CELLxGENE and 10x keep gene symbols when ``var_names`` are IDs.
SYMBOL_COLUMNS = ("feature_name", "gene_symbols")
_FEATURE_TYPE_COLUMNS = ("feature_types", "feature_type", "modality")
_RNA_TYPES = {"gene expression", "gene_expression", "gex", "rna"}
#: A numeric covariate with at most so many distinct whole numbers may be a code.
_MAX_CODE_LEVELS = 20


def _format_label(value: Any) -> str:
    """A label as text. Whole floats lose their ``.0``, since one missing value makes a column of integers float."""
    return str(int(value)) if isinstance(value, float | np.floating) and float(value).is_integer() else str(value)


@dataclass(frozen=True)
class Labels:
    """A column of ``obs`` as codes into ``names``, the labels in use. Missing values are -1."""

    key: str
    codes: np.ndarray
    names: list[str]

    @property
    def sizes(self) -> np.ndarray:
        """The number of cells with each label."""
        return np.bincount(self.codes[self.codes >= 0], minlength=len(self.names))

    def find(self, value: Any, argument: str) -> int:
        """The code of the label that the user named in ``argument``."""
        text = _format_label(value)
        if text in self.names:
            return self.names.index(text)
        close = [code for code, name in enumerate(self.names) if _normalize_name(name) == _normalize_name(text)]
        if len(close) != 1:
            raise ValueError(
                f"{argument}={value!r} is not a label in adata.obs[{self.key!r}]: "
                f"{format_first_values(self.names, 20)}."
            )
        return close[0]

    def find_all(self, values: Any, argument: str) -> list[int]:
        """The codes of one label, several, or ``None``."""
        values = [] if values is None else values if types.is_list_like(values) else [values]
        return list(dict.fromkeys(self.find(value, argument) for value in values))


def _get_column(adata: AnnData, key: str, axis: Axis) -> pd.Series:
    table = getattr(adata, axis)
    if not isinstance(key, str) or key not in table:
        raise ValueError(
            f"adata.{axis}[{key!r}] is missing. Columns present: {format_first_values(table.columns, 20) or 'none'}."
        )
    register_input(adata, axis, key)
    return table[key]


def _read_codes(adata: AnnData, key: str, axis: Axis) -> tuple[np.ndarray, list[str]]:
    values = pd.Categorical(_get_column(adata, key, axis)).remove_unused_categories()
    texts = [_format_label(category).strip() for category in values.categories]
    merged, names = pd.factorize(np.array([None if text in {"", "-1", "-1.0"} else text for text in texts], object))
    return np.append(merged, -1)[values.codes].astype(np.int64), list(names)


def read_labels(adata: AnnData, key: str | Sequence[str], *, allow_missing: bool = True, axis: Axis = "obs") -> Labels:
    """Read ``obs[key]``, in the order of its categories, or sorted. Blank text and -1 count as missing.

    Several keys give a label for each combination that occurs.
    """
    keys: Any = list(key) if types.is_list_like(key) and len(key) else [key]
    codes, names = _read_codes(adata, keys[0], axis)
    for other_codes, other_names in (_read_codes(adata, other, axis) for other in keys[1:]):
        is_labelled = (codes >= 0) & (other_codes >= 0)
        pairs, combined = np.unique((codes * len(other_names) + other_codes)[is_labelled], return_inverse=True)
        names = [f"{names[pair // len(other_names)]}, {other_names[pair % len(other_names)]}" for pair in pairs]
        codes = np.full(len(codes), -1)
        codes[is_labelled] = combined
    key = ", ".join(keys)
    missing = int((codes < 0).sum())
    if missing and (not allow_missing or missing == len(codes)):
        raise ValueError(
            f"adata.{axis}[{key!r}] has {missing:,} missing values (NaN, blank or -1). "
            f"Label those {_AXIS_NAMES[axis]}, or drop them."
        )
    return Labels(key, codes, names)


def read_numeric(adata: AnnData, key: str, *, allow_missing: bool = False, axis: Axis = "obs") -> np.ndarray:
    """Read ``obs[key]`` as float64. With ``allow_missing``, NaN and infinity come back as NaN."""
    column = _get_column(adata, key, axis)
    try:
        values = pd.to_numeric(column.astype(object) if column.dtype == "category" else column)
    except (TypeError, ValueError) as error:
        raise ValueError(f"adata.{axis}[{key!r}] must hold numbers: {error}.") from None
    array = values.to_numpy(np.float64, na_value=np.nan, copy=True)
    non_finite = ~np.isfinite(array)
    if non_finite.any() and not allow_missing:
        raise ValueError(
            f"adata.{axis}[{key!r}] has {non_finite.sum():,} NaN or infinite values. "
            f"Fill them, or drop those {_AXIS_NAMES[axis]}."
        )
    array[non_finite] = np.nan
    return array


def build_design(adata: AnnData, keys: str | Sequence[str] | None, *, axis: Axis = "obs") -> pd.DataFrame:
    """Covariates as float64 columns, without an intercept.

    A key names a numeric column, a column of labels (one indicator for each label but the first), or, for cells, an
    ``obsm`` array. The result has no columns if there are no keys, and is not checked for rank.
    """
    columns: dict[str, np.ndarray] = {}
    for key in [keys] if isinstance(keys, str) else () if keys is None else keys:
        if axis == "obs" and key in adata.obsm and key not in adata.obs:
            columns |= {f"{key}[{i}]": values for i, values in enumerate(read_embedding(adata, key).values.T)}
        elif types.is_numeric_dtype(_get_column(adata, key, axis)):
            columns[key] = read_numeric(adata, key, axis=axis)
            _report_ambiguous_covariate(columns[key], f"adata.{axis}[{key!r}]")
        else:
            labels = read_labels(adata, key, allow_missing=False, axis=axis)
            columns |= {f"{key}[{name}]": labels.codes == code for code, name in enumerate(labels.names) if code}
    return pd.DataFrame(columns, index=pd.RangeIndex(len(getattr(adata, axis))), dtype=np.float64)


def _report_ambiguous_covariate(values: np.ndarray, name: str) -> None:
    """Two values give the same model either way; more may be doses or batch codes."""
    levels = pd.unique(values)
    if 2 < len(levels) <= min(_MAX_CODE_LEVELS, len(values) // 2) and (levels == levels.round()).all():
        logger.warning(
            "%s has %d distinct whole numbers, and is read as a numeric covariate with one linear effect. "
            "If they are codes of batches or donors, make it categorical: `%s = %s.astype('category')`.",
            *(name, len(levels), name, name),
        )


def _normalize_name(name: Any) -> str:
    return str(name).strip("\ufeff").strip().casefold()


def match_genes(genes: AnnData | Iterable[Any], names: Iterable[Any]) -> dict[str, list[int]]:
    """Map each of ``names`` to its indices in ``genes``. An AnnData is searched by ``var_names``, then by symbols."""
    if not isinstance(genes, AnnData):
        return _match_names(genes, names)
    matches = _match_names(genes.var_names, names)
    for column in SYMBOL_COLUMNS:
        if column in genes.var and (unknown := [name for name, indices in matches.items() if not indices]):
            matches |= _match_names(genes.var[column], unknown)
    return matches


def _match_names(var_names: Iterable[Any], names: Iterable[Any]) -> dict[str, list[int]]:
    """Map each of ``names`` to its positions in ``var_names``: none if it is unknown, several if it repeats there.

    Blanks are skipped, and stray spaces ignored. An exact spelling wins; otherwise letter case is ignored, unless
    that leaves a choice between different genes.
    """
    spellings: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for position, name in enumerate(var_names):
        spellings[_normalize_name(name)].setdefault(str(name).strip(), []).append(position)
    matches = {}
    for name in names:
        if pd.isna(name) or not _normalize_name(name):
            continue
        text = str(name).strip("\ufeff").strip()
        options = spellings.get(_normalize_name(name), {})
        if text not in options and len(options) > 1:
            raise ValueError(
                f"The gene {text!r} could be any of {format_first_values(options)}. Spell it as in adata.var_names."
            )
        matches[text] = options.get(text) or next(iter(options.values()), [])
    return matches


def select_genes(adata: AnnData, selection: Any, argument: str, *, allow_unknown: bool = False) -> np.ndarray:
    """Indices of the genes in ``selection``, in its order: names, one name, a mask or a Boolean ``var`` column.

    With ``allow_unknown``, for published lists that cover more than the data, unknown names are reported and skipped.
    """
    if isinstance(selection, str):
        selection = adata.var[selection] if selection in adata.var and selection not in adata.var_names else [selection]
    if not isinstance(selection, Iterable) or getattr(selection, "ndim", 1) != 1:
        kind = type(selection).__name__
        raise ValueError(
            f"{argument} must be a list of gene names or a mask; got a {kind}. Of a table, pass one column."
        )
    if isinstance(selection, set | frozenset):
        selection = sorted(selection, key=str)
    if isinstance(selection, pd.Series) and types.infer_dtype(selection) == "boolean":
        selection = align_to_axis(adata, selection, "var", argument)
    values = pd.Series(list(selection), dtype=object)
    if types.infer_dtype(values) == "boolean":
        if len(values) != adata.n_vars:
            raise ValueError(f"{argument} is a mask of length {len(values):,}, and adata has {adata.n_vars:,} genes.")
        positions = np.flatnonzero(values.astype("boolean").fillna(False)).tolist()
    else:
        matches = match_genes(adata, values)
        positions = list(dict.fromkeys(p for indices in matches.values() for p in indices))
        if unknown := [name for name, indices in matches.items() if not indices]:
            message = f"{len(unknown):,} of the {len(matches):,} genes in {argument} are not in adata.var_names"
            if not allow_unknown or not positions:
                raise ValueError(
                    f"{message}: {format_first_values(unknown)}. Name genes of adata, or a Boolean column of adata.var."
                )
            logger.warning("%s, and are left out: %s.", message, format_first_values(unknown))
    if not positions:
        raise ValueError(f"{argument} selects no genes.")
    return np.array(positions, np.int64)


def read_rna_mask(adata: AnnData) -> np.ndarray:
    """False for features that ``var`` marks as another modality, such as antibodies. Without RNA, all are kept."""
    for column in _FEATURE_TYPE_COLUMNS:
        if column in adata.var:
            feature_types = pd.Categorical(adata.var[column])
            is_rna = [_normalize_name(name) in _RNA_TYPES for name in feature_types.categories]
            mask = np.array([*is_rna, True])[feature_types.codes]
            if mask[feature_types.codes >= 0].any():
                return mask
    return np.ones(adata.n_vars, bool)


def read_gene_mask(adata: AnnData, mask_var: Any) -> np.ndarray:
    """``mask_var`` as a Boolean array; ``None`` is every RNA feature."""
    if mask_var is None:
        return read_rna_mask(adata)
    mask = np.zeros(adata.n_vars, bool)
    mask[select_genes(adata, mask_var, "mask_var")] = True
    return mask
