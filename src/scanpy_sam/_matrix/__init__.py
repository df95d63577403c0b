"""Passes over the big matrix, wherever it is stored."""

from .block import Block, Transform
from .layers import CACHED_ENTRIES, build_dense_layer, build_layer, compress_if_sparse, select_native_dtype
from .loading import MatrixSummary, load_outliers, load_sparse_genes, load_sparse_rows, project_cells, summarize_matrix
from .matrix import Matrix
from .neighborhoods import compute_neighborhood_moments
from .passes import (
    GeneMoments,
    Scan,
    compute_gene_moments,
    compute_log_and_linear_moments,
    gather_rows,
    index_columns,
    load_dense,
    load_rows,
    multiply_right,
    multiply_transposed,
    scan_matrix,
)
from .sparse_rows import SparseRows

__all__ = [
    "CACHED_ENTRIES",
    "Block",
    "GeneMoments",
    "Matrix",
    "MatrixSummary",
    "Scan",
    "SparseRows",
    "Transform",
    "build_dense_layer",
    "build_layer",
    "compress_if_sparse",
    "compute_gene_moments",
    "compute_log_and_linear_moments",
    "compute_neighborhood_moments",
    "gather_rows",
    "index_columns",
    "load_dense",
    "load_outliers",
    "load_rows",
    "load_sparse_genes",
    "load_sparse_rows",
    "multiply_right",
    "multiply_transposed",
    "project_cells",
    "scan_matrix",
    "select_native_dtype",
    "summarize_matrix",
]
