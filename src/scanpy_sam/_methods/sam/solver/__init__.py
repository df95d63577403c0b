"""The self-assembling manifold: graph → spatial dispersion → gene weights → PCA → graph.

All work that grows with the number of cells goes through ``_matrix.loading``, ``_matrix.SparseRows`` and
``_numerics.neighbors``.
"""

from ...._matrix import project_cells
from .embedding import MAX_PCA_ENTRIES, Manifold
from .fit import SamFit, fit_sam
from .inputs import Data, get_subsample_size, normalize_cell_norms
from .settings import FLAVORS, Settings

__all__ = [
    "FLAVORS",
    "MAX_PCA_ENTRIES",
    "Data",
    "Manifold",
    "SamFit",
    "Settings",
    "fit_sam",
    "get_subsample_size",
    "normalize_cell_norms",
    "project_cells",
]
