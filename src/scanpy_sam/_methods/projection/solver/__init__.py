"""Query cells relative to a reference: arrays in, frozen dataclasses out."""

from .coordinates import interpolate_corrections, interpolate_layout
from .labels import LabelTransfer, transfer_labels
from .normalization import normalize_to_reference

__all__ = [
    "LabelTransfer",
    "interpolate_corrections",
    "interpolate_layout",
    "normalize_to_reference",
    "transfer_labels",
]
