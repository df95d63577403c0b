"""Keys written by ``pp.scone``."""

from __future__ import annotations

SCONE = "scone"

#: The values of the ``var`` column: negative controls for fitting and for scoring, and positive controls.
FITTING, SCORING, POSITIVE = ROLES = ("fitting", "scoring", "positive")


def get_control_key(key: str) -> str:
    """Return the ``var`` key of each control gene's role."""
    return f"{key}_control"


def get_scored_key(key: str) -> str:
    """Return the ``obs`` key of the mask of cells on which the procedures were scored."""
    return f"{key}_scored"
