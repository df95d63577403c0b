"""The one expected outcome of each function on lazy storage and after subsetting. Unlisted functions succeed.

`python tests/contract/support.py` rewrites the support table of docs/out_of_core.md from these lists.
"""

import re
from pathlib import Path

#: These raise a ValueError that names `to_memory` for a backed or Dask matrix.
IN_MEMORY_ONLY = [
    "pp.adjust",
    "pp.log_normalize",
    "pp.recipe_sam",
    "pp.regress_gene_set",
    "pp.ruv",
    "pp.scone",
    "pp.scone_apply",
    "datasets.corrupt",
]
#: These subset the object, which anndata allows for a Dask matrix and not for a backed one.
NOT_BACKED = ["pp.filter_cells_qc", "pp.filter_genes_detected"]
#: These raise a ValueError with "stale" after a cluster's cells, or some genes, are dropped and the rest reordered.
STALE_AFTER_SUBSETTING = {
    "cells": ["pl.assembly", "tl.lineage_genes", "tl.slingshot_curves"],
    "genes": [],
}

PAGE = Path(__file__).parents[2] / "docs" / "out_of_core.md"
TABLE_PATTERN = re.compile(r"^\| Function \| Backed \| Dask \|\n(?:\|.*\n)+", re.M)


def is_supported(name, storage):
    return name not in IN_MEMORY_ONLY and not (storage == "backed" and name in NOT_BACKED)


def format_support_table():
    lines = ["| Function | Backed | Dask |", "|---|---|---|"]
    for names in (IN_MEMORY_ONLY, NOT_BACKED):
        outcomes = ["yes" if is_supported(names[0], storage) else "no" for storage in ("backed", "dask")]
        lines.append(f"| {', '.join(f'`{name}`' for name in names)} | {' | '.join(outcomes)} |")
    return "\n".join([*lines, "| Every other function | yes | yes |", ""])


if __name__ == "__main__":
    PAGE.write_text(TABLE_PATTERN.sub(format_support_table(), PAGE.read_text("utf-8")), "utf-8")
