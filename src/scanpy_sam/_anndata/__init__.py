"""Reading and validating AnnData inputs, and writing results with their provenance."""

from .annotations import (
    Labels,
    build_design,
    match_genes,
    read_gene_mask,
    read_labels,
    read_numeric,
    read_rna_mask,
    select_genes,
)
from .arguments import align_to_axis
from .checksums import hash_names
from .context import is_explicit
from .device import use_device
from .embedding import Embedding, find_embedding_key, read_embedding
from .expression import Expression, Units, apply_log_normalization, compute_total_scaling, read_expression
from .graph import add_self_edges, read_graph
from .locations import read_raw
from .outputs import Outputs, check_key_available, check_names_unchanged, get_required_result
from .provenance import FORMAT, PROVENANCE_KEY, Source, get_source, is_replaceable, is_written_by
from .public import public_function
from .rename_categories import extend_rename_categories
from .renaming import LabelMatch, fingerprint_labels, match_labels
from .validation import (
    check_min_integer,
    check_option,
    check_range,
    create_generator,
    format_first_values,
    logger,
    require_memory,
    warn_user,
)

extend_rename_categories()

__all__ = [
    "FORMAT",
    "PROVENANCE_KEY",
    "Embedding",
    "Expression",
    "LabelMatch",
    "Labels",
    "Outputs",
    "Source",
    "Units",
    "add_self_edges",
    "align_to_axis",
    "apply_log_normalization",
    "build_design",
    "check_key_available",
    "check_min_integer",
    "check_names_unchanged",
    "check_option",
    "check_range",
    "compute_total_scaling",
    "create_generator",
    "find_embedding_key",
    "fingerprint_labels",
    "format_first_values",
    "get_required_result",
    "get_source",
    "hash_names",
    "is_explicit",
    "is_replaceable",
    "is_written_by",
    "logger",
    "match_genes",
    "match_labels",
    "public_function",
    "read_embedding",
    "read_expression",
    "read_gene_mask",
    "read_graph",
    "read_labels",
    "read_numeric",
    "read_raw",
    "read_rna_mask",
    "require_memory",
    "select_genes",
    "use_device",
    "warn_user",
]
