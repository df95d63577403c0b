"""Checksums that tell an edited result from one that was only subset, reordered, converted or saved."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from .._parallel import split_range

if TYPE_CHECKING:
    from anndata import AnnData

#: The axes along which each slot is subset.
SLOT_AXES = {
    "obs": ("obs",),
    "var": ("var",),
    "obsm": ("obs",),
    "varm": ("var",),
    "obsp": ("obs", "obs"),
    "layers": ("obs", "var"),
    "uns": (),
}
#: A matrix is sampled at so many rows, and at so many non-zero entries of each.
_N_PROBE_ROWS, _N_PROBES_PER_ROW = 256, 8


def _digest(*parts: bytes) -> str:
    return hashlib.blake2b(b"\0".join(parts), digest_size=8).hexdigest()


def hash_names(names: pd.Index) -> str:
    """A short digest of cell or gene names in their order, for results in ``uns`` that refer to positions."""
    return _digest("\0".join(map(str, pd.Index(names).tolist())).encode())


def hash_values(values: Any) -> np.ndarray:
    """A uint64 hash of each value of a column, whatever its dtype: saving turns text into categories."""
    column = pd.Series(values, copy=False)
    if pd.api.types.is_numeric_dtype(column):
        numbers = column.to_numpy(np.float64, na_value=np.nan)
        return np.where(np.isnan(numbers), np.uint64(0), pd.util.hash_array(numbers + 0.0) | np.uint64(1))
    if isinstance(column.dtype, pd.CategoricalDtype):
        return np.append(hash_values(column.cat.categories), np.uint64(0))[column.cat.codes.to_numpy()]
    texts = np.array(list(map(str, column.tolist())), object)
    return np.where(column.isna(), np.uint64(0), pd.util.hash_array(texts, categorize=False))


def match_rows(stored_hashes: np.ndarray, names: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    """The stored and the current indices of the rows that both have, given the :func:`hash_values` of stored names.

    Rows match by name, and names that repeat are skipped. If all were renamed and none dropped, they match in order.
    """
    stored, current = pd.Index(stored_hashes), pd.Index(hash_values(names))
    if len(stored) == len(current) and (stored.equals(current) or not current.isin(stored).any()):
        return np.arange(len(stored)), np.arange(len(stored))
    unique = np.flatnonzero(~stored.duplicated(keep=False))
    indices = stored[unique].get_indexer(current)
    matched = np.flatnonzero((indices >= 0) & ~current.duplicated(keep=False))
    return unique[indices[matched]], matched


def is_in_memory(array: Any) -> bool:
    """Whether ``array`` is a NumPy or SciPy array."""
    return isinstance(array, np.ndarray) or sp.issparse(array)


def _to_bits(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(values, np.float32).view(np.uint32)


def _hash_rows(value: Any) -> np.ndarray:
    if np.ndim(value) == 1:
        return hash_values(value)
    if isinstance(value, pd.DataFrame):
        words = np.array([hash_values(column) for _, column in value.items()], np.uint64).reshape(-1, len(value)).T
    else:
        array = value.toarray() if sp.issparse(value) else np.asarray(value)
        words = _to_bits(array) if array.dtype.kind in "biuf" else hash_values(array.ravel())
        words = words.reshape(len(array), array.size // max(len(array), 1))
    multipliers = pd.util.hash_array(np.arange(words.shape[1])) | np.uint64(1)
    return pd.util.hash_array(np.einsum("ij,j->i", words, multipliers, dtype=np.uint64))


def _sample_entries(matrix: Any) -> np.ndarray:
    """The row, column and float32 bits of some non-zero entries; the same for dense and sparse storage."""
    rows = np.unique(np.linspace(0, matrix.shape[0] - 1, _N_PROBE_ROWS).astype(int))[: matrix.shape[0]]
    sample = sp.csr_matrix(matrix[rows], dtype=np.float32)
    sample.sum_duplicates()
    sample.eliminate_zeros()
    lengths = np.diff(sample.indptr)
    # Each row starts at another phase, so that the probes cover many columns.
    phases = (np.arange(len(rows))[:, None] * 0.618 % 1 + np.arange(_N_PROBES_PER_ROW)) / _N_PROBES_PER_ROW
    entries = np.unique((sample.indptr[:-1, None] + (phases * lengths[:, None]).astype(int))[lengths > 0])
    entry_rows = rows[np.searchsorted(sample.indptr, entries, "right") - 1]
    return np.array([entry_rows, sample.indices[entries], _to_bits(sample.data[entries])], np.uint32)


def _sum_entries(matrix: Any) -> int:
    """The sum of all float32 bit patterns, modulo 2**31 so that zeros of either sign add nothing."""
    values = matrix.data if sp.issparse(matrix) else matrix
    blocks = split_range(len(values), 2**22 // max(values[:1].size, 1))
    return sum(int(_to_bits(values[block]).sum(dtype=np.uint32)) for block in blocks) % 2**31


def _digest_record(value: Any) -> str:
    """The digest of a value in ``uns``. Long text arrays are sampled."""
    if isinstance(value, Mapping | pd.DataFrame):
        items = sorted((str(key), _digest_record(item)) for key, item in value.items() if item is not None)
        return _digest(repr(items).encode())
    if sp.issparse(value):
        return str(_sum_entries(value))
    if isinstance(value, list | tuple) and any(isinstance(item, list | tuple | Mapping) for item in value):
        return _digest(*(_digest_record(item).encode() for item in value))
    array = np.asarray(value)
    if array.dtype.names:  # `rename_categories` renames the fields
        return _digest(*(_digest_record(array[name]).encode() for name in array.dtype.names))
    if array.dtype.kind in "biuf":
        return _digest(_to_bits(array).tobytes())
    return _digest(hash_values(array.ravel()[:: array.size // 1024 + 1].astype(object)).tobytes())


@dataclass(frozen=True)
class Checksum:
    """The ``digest`` of a whole value, and the ``details`` by which a part of it is checked.

    ``details`` has 16 bits for each row, or for a matrix its sampled entries. ``axes`` pairs each of the slot's axes
    with the :func:`hash_names` and the :func:`hash_values` of its names.
    """

    digest: str
    details: np.ndarray
    axes: tuple[tuple[str, np.ndarray], ...] = ()


def compute_checksum(slot: str, value: Any) -> Checksum:
    """The checksum of a value in ``slot``, without its axes."""
    if slot == "uns":
        return Checksum(_digest_record(value), np.empty(0, np.uint16))
    if len(SLOT_AXES[slot]) == 1:
        hashes = _hash_rows(value)
        return Checksum(_digest(hashes.tobytes()), (hashes >> np.uint64(48)).astype(np.uint16))
    if not is_in_memory(value):
        return Checksum("", np.empty((3, 0), np.uint32))
    entries = _sample_entries(value)
    return Checksum(_digest(entries.tobytes(), str(_sum_entries(value)).encode()), entries)


def matches_checksum(adata: AnnData, slot: str, key: str, checksum: Checksum, *, sample_only: bool = False) -> bool:
    """Whether what remains of ``adata.<slot>[key]`` has the values that it had. A matrix on disk is not read."""
    value = getattr(adata, slot)[key]
    is_matrix = len(SLOT_AXES[slot]) == 2
    if is_matrix and not (is_in_memory(value) and checksum.digest):
        return True
    names = [getattr(adata, f"{axis}_names") for axis in SLOT_AXES[slot]]
    axes = list(zip(names, checksum.axes, strict=True))
    if not is_matrix:
        current = compute_checksum(slot, value)
        if slot == "uns" or current.digest == checksum.digest or hash_names(names[0]) == checksum.axes[0][0]:
            return current.digest == checksum.digest
        stored_rows, rows = match_rows(checksum.axes[0][1], names[0])
        return bool((checksum.details[stored_rows] == current.details[rows]).all())
    is_same_axis = [hash_names(axis_names) == digest for axis_names, (digest, _) in axes]
    if all(is_same_axis) and not sample_only:
        return compute_checksum(slot, value).digest == checksum.digest
    coordinates = checksum.details[:2].astype(np.int64)
    for dimension, (axis_names, (_, hashes)) in enumerate(axes):
        if not is_same_axis[dimension]:
            lookup = np.full(len(hashes), -1)
            np.put(lookup, *match_rows(hashes, axis_names))
            coordinates[dimension] = lookup[coordinates[dimension]]
    remains = (coordinates >= 0).all(axis=0)
    if not remains.any():
        return True
    values = value[tuple(coordinates[:, remains])]
    return bool((_to_bits(np.asarray(values).ravel()) == checksum.details[2, remains]).all())
