"""Keys written by ``pp.log_normalize``, ``pp.ruv`` and ``pp.adjust``."""

from __future__ import annotations

NORMALIZED = "normalized"
RUV = "ruv"
ADJUSTED = "adjusted"


def get_size_factor_key(key_added: str | None) -> str:
    """Return the ``obs`` key of the size factors."""
    return "size_factor" if key_added is None else f"{key_added}_size_factor"


def get_factors_key(key: str) -> str:
    """Return the ``obsm`` key of RUV's unwanted factors."""
    return f"X_{key}"


def get_control_key(key: str) -> str:
    """Return the ``var`` key of the mask of control genes."""
    return f"{key}_control"
