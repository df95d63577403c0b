"""The explorer's response at 200,000 cells, from a click in Chromium until the result is drawn.

Needs the `explore` and `browser` extras, and Chromium. Usage: python benchmarks/explorer.py [cells.h5ad]
The file is simulated if it does not exist.
"""

import runpy
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from playwright.sync_api import expect

HARNESS = runpy.run_path(str(Path(__file__).parents[1] / "tests/explorer/jupyter_harness.py"))
CELL = """
import time, anndata, scanpy_sam as sam
adata = anndata.read_h5ad({path!r})
started = time.perf_counter()
explorer = sam.pl.explore(adata, color="true_time")
opening, act, spent = time.perf_counter() - started, explorer.run_action, []
def timed(action):
    started = time.perf_counter()
    act(action)
    spent.append(time.perf_counter() - started)
explorer.run_action = timed
explorer
"""


def simulate_cells(path):
    import scanpy_sam as sam

    adata = sam.datasets.branching(200_000, 500)
    sam.tl.sam(adata)
    adata.write_h5ad(path)


def measure_actions(notebook):
    explorer = notebook.explorer
    legend, genes = explorer.locator(".sam-legend"), explorer.locator(".sam-genes option")
    print(notebook.evaluate_in_kernel("f'{adata.shape}, {adata.X.nnz:,} non-zeros; opened in {opening:.2f} s'"))

    @contextmanager
    def time_action(name):
        notebook.evaluate_in_kernel("spent.clear()")
        started = time.perf_counter()
        yield
        notebook.wait_until_drawn()
        total_seconds, kernel_seconds = time.perf_counter() - started, notebook.evaluate_in_kernel("sum(spent)")
        print(f"{name:34} kernel {kernel_seconds:.2f} s, in all {total_seconds:.2f} s")

    with time_action("colour by a column"):
        notebook.find_control("Column").select_option(label="cluster")
        expect(legend).to_contain_text("cluster")
    with time_action("colour by a gene"):
        genes.nth(0).click()
        expect(legend).to_contain_text("gene")
    with time_action("averaged gene, first call"):
        notebook.find_control("Average genes over neighbours").check()
        expect(legend).to_contain_text("averaged")
    name = genes.nth(1).inner_text().split()[-1]
    with time_action("averaged gene"):
        genes.nth(1).click()
        expect(legend).to_contain_text(f"{name} ")
    box = notebook.canvas.bounding_box()
    notebook.drag_lasso(np.array([(0.5, 0.02), (0.5, 0.98), (0.02, 0.5)]) * [box["width"], box["height"]])
    with time_action("lasso, with markers, first call"):
        notebook.page.mouse.up()
        expect(explorer.locator(".sam-markers option").first).to_be_visible()
    print(notebook.evaluate_in_kernel("len(explorer.selection)"), "cells selected")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        path = Path(sys.argv[1] if len(sys.argv) > 1 else f"{directory}/cells.h5ad").resolve()
        if not path.exists():
            simulate_cells(path)
        with HARNESS["open_notebook"](directory, CELL.format(path=str(path))) as notebook:
            measure_actions(notebook)
