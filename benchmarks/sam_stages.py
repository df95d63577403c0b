"""Where tl.sam spends its time on one thread, and how much of it further threads cannot share.

That is the time outside the tasks of the thread pool. It leaves out the time for which a task holds the GIL.
"""

import argparse
import logging
import sys
import time
from collections import Counter
from functools import wraps

import anndata as ad
import atlas
import pandas as pd

import scanpy_sam as sam
from scanpy_sam import _parallel
from scanpy_sam._anndata import Outputs
from scanpy_sam._methods.sam.api import sam as api
from scanpy_sam._methods.sam.solver import fit

STAGES = {
    "Checking the matrix": (api, "read_sam_data"),
    "Moments, outliers and subsample": (fit, "summarize_data"),
    "Structure test": (fit, "run_parallel_analysis"),
    "Iterating the weights": (fit, "_iterate_weights"),
    "PCA of all cells": (fit, "refine_on_cells"),
    "Neighbours": (api, "find_cell_neighbors"),
    "Connectivities": (api, "stage_graph"),
    "Writing": (Outputs, "write"),
}
OTHER = "Other"


class Profiler:
    """Seconds by stage, in total and inside tasks."""

    def __init__(self):
        self.stage, self.depth = OTHER, 0
        self.seconds, self.task_seconds = Counter(), Counter()

    def time_stage(self, stage, function):
        @wraps(function)
        def run_stage(*args, **options):
            self.stage, start = stage, time.perf_counter()
            result = function(*args, **options)
            self.seconds[stage] += time.perf_counter() - start
            self.stage = OTHER
            return result

        return run_stage

    def time_tasks(self, mapper):
        @wraps(mapper)
        def map_tasks(function, items, **options):
            items = list(items)

            def run_task(item):
                self.depth, start = self.depth + 1, time.perf_counter()
                result = function(item)
                self.depth -= 1
                self.task_seconds[self.stage] += (time.perf_counter() - start) * (not self.depth)
                return result

            return mapper(run_task if len(items) > 1 else function, items, **options)

        return map_tasks


def install_profiler():
    profiler = Profiler()
    for stage, (owner, name) in STAGES.items():
        setattr(owner, name, profiler.time_stage(stage, getattr(owner, name)))
    for name in ("map_parallel", "imap_parallel"):
        original = getattr(_parallel, name)
        for module in [module for key, module in sys.modules.items() if key.startswith("scanpy_sam")]:
            if vars(module).get(name) is original:
                setattr(module, name, profiler.time_tasks(original))
    return profiler


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="an h5ad file of counts; by default, a simulated atlas")
    parser.add_argument("--cells", type=int, default=100_000)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    adata = ad.read_h5ad(args.file) if args.file else atlas.simulate_atlas(args.cells, seed=1)
    sam.tl.sam(adata[:15_000].copy())
    profiler, start = install_profiler(), time.perf_counter()
    sam.tl.sam(adata, n_jobs=1)
    profiler.seconds[OTHER] = time.perf_counter() - start - profiler.seconds.total()
    table = pd.DataFrame({"seconds": profiler.seconds})
    table["outside tasks"] = table["seconds"] - [profiler.task_seconds[stage] for stage in table.index]
    table.loc["Total"] = table.sum()
    print(table.round(3).to_string())
    print(f"Outside tasks: {table.loc['Total', 'outside tasks'] / table.loc['Total', 'seconds']:.1%}")


if __name__ == "__main__":
    main()
