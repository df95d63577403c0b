"""Keys of the QC filter and of ``pp.qc_pca``."""

from __future__ import annotations

from dataclasses import dataclass

#: ``uns``: what ``pp.filter_cells_qc`` dropped, and why.
CELL_FILTER = "qc_filter"


@dataclass(frozen=True)
class QcPcaKeys:
    """The keys of one run of ``pp.qc_pca``."""

    #: ``obsm``: components of the QC measures, and those of expression that they were compared with.
    scores: str
    expression: str
    #: ``uns``
    record: str


def get_qc_pca_keys(key_added: str | None = None) -> QcPcaKeys:
    """The keys for a ``key_added``. As with Scanpy's embeddings, the scores then go under that very name."""
    name = key_added or "qc_pca"
    return QcPcaKeys(key_added or "X_qc_pca", f"{name}_expression", f"{name}_fit")
