"""The explorer as a user meets it. Screenshots go to $SCREENSHOTS, or else to the test's temporary directory."""

import io
import os
import runpy
from pathlib import Path
from urllib.parse import urlsplit

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same
from matplotlib.colors import to_rgb

import scanpy_sam as sam

pytest.importorskip("jscatter")
pytest.importorskip("jupyterlab")
expect = pytest.importorskip("playwright.sync_api").expect
harness = runpy.run_path(str(Path(__file__).with_name("jupyter_harness.py")))
pytestmark = [
    pytest.mark.browser,
    pytest.mark.skipif(not harness["CHROMIUM"], reason="needs chromium on PATH, or its path in CHROMIUM"),
]

#: As on a busy machine, anywidget's two-second timeout expires before the widgets have loaded.
SLOW_START = """
const createTimeout = AbortSignal.timeout.bind(AbortSignal);
AbortSignal.timeout = (milliseconds) => {
    if (milliseconds !== 2000) return createTimeout(milliseconds);
    window.expiredTimeoutCount = (window.expiredTimeoutCount ?? 0) + 1;
    const controller = new AbortController();
    queueMicrotask(() => controller.abort());
    return controller.signal;
};
"""
GENE, LABEL = "<img src=x class=markup>", "<b class=markup>$T$ & NK</b>"
CELL = """
import anndata, scanpy_sam as sam
adata = anndata.read_h5ad("cells.h5ad")
explorer = sam.pl.explore(adata)
explorer
"""


def count_pixels(notebook, color):
    image = plt.imread(io.BytesIO(notebook.canvas.screenshot()))[..., :3]
    return np.count_nonzero(np.abs(image - to_rgb(color)).max(axis=2) < 0.15)


def test_in_jupyterlab(tmp_path):
    adata = sam.datasets.branching(1000, 200)
    sam.tl.sam(adata)
    adata.var_names = np.where(adata.var["sam_rank"] == 3, GENE, adata.var_names).astype(object)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    shots = Path(os.environ.get("SCREENSHOTS", tmp_path))

    with harness["open_notebook"](tmp_path, CELL) as notebook:
        explorer = notebook.explorer
        legend, breadcrumb = explorer.locator(".sam-legend"), explorer.locator(".sam-breadcrumb")

        def save_screenshot(name):
            notebook.wait_until_drawn()
            explorer.screenshot(path=shots / f"{name}.png")

        notebook.find_control("Column").select_option(label="cluster")
        expect(legend).to_contain_text("cluster")
        save_screenshot("1-clusters")
        assert count_pixels(notebook, "tab:orange") > 200

        notebook.find_control("Gene").fill("IMG")
        genes = explorer.locator(".sam-genes option")
        expect(genes).to_have_count(1)
        genes.click()
        expect(legend).to_contain_text(GENE)
        notebook.find_control("Average genes over neighbours").check()
        expect(legend).to_contain_text("averaged")
        save_screenshot("2-gene")
        assert count_pixels(notebook, "#440154") > 200
        assert notebook.evaluate_in_plot("api.get('points').map(p => p[2])") == notebook.evaluate_in_kernel(
            "explorer.session.picture.coloring.codes.tolist()"
        )

        # The lasso takes the cells on one side of a vertical line, give or take a few pixels.
        x = np.array(notebook.evaluate_in_plot("api.get('points').map((_, i) => api.getScreenPosition(i)[0])"))
        box, edge = notebook.canvas.bounding_box(), np.quantile(x, 0.45)
        notebook.drag_lasso([(edge, 3), (edge, box["height"] - 3), (3, box["height"] - 3), (3, 3)])
        notebook.page.mouse.up()
        expect(explorer.locator(".sam-markers option").first).to_be_visible()
        chosen = adata.obs_names.isin(notebook.evaluate_in_kernel("list(explorer.selection)"))
        assert chosen[x < edge - 8].all() and not chosen[x > edge + 8].any()
        assert adata.obsm["X_sam"][chosen, 0].max() < np.quantile(adata.obsm["X_sam"][:, 0], 0.55)
        explorer.locator(".sam-markers option").first.click()
        save_screenshot("3-lasso")

        assert notebook.evaluate_in_kernel("list(adata.obs)") == list(adata.obs)
        notebook.find_control("Label").fill(LABEL)
        notebook.press_button("Save label to adata")
        expect(legend).to_contain_text(LABEL)
        assert notebook.evaluate_in_kernel(f"(adata.obs['selection'] == {LABEL!r}).tolist()") == chosen.tolist()
        save_screenshot("4-label")
        assert explorer.locator(".markup, mjx-container").count() == 0

        notebook.open_tab("SAM")
        expect(notebook.find_control("Then draw")).to_have_value("UMAP up to 20,000 cells")
        notebook.find_control("Then draw").select_option(label="SAM components")
        notebook.open_tab("Lasso")
        notebook.press_button("Rerun SAM on these cells")
        expect(breadcrumb).to_have_text(f"1,000 cells › {chosen.sum()} cells")
        save_screenshot("5-subset")
        assert notebook.evaluate_in_plot("[api.get('points').length, api.get('selectedPoints').length]") == [
            chosen.sum(),
            0,
        ]
        notebook.press_button("Back")
        expect(breadcrumb).to_have_text("1,000 cells")

        notebook.open_tab("Lineages")
        notebook.find_control("Clusters").select_option(label="cluster")
        expect(notebook.find_control("Root").locator("option")).to_have_count(7)
        notebook.find_control("Root").select_option(label="0")
        notebook.press_button("Find lineages")
        expect(explorer).to_contain_text("Lineage 2: 0")
        notebook.press_button("Rank genes")
        expect(explorer.locator(".sam-figure")).to_be_visible()
        save_screenshot("6-lineages")
        assert count_pixels(notebook, "black") > 200
        assert "sam.tl.slingshot(view, 'cluster', start='0')" in explorer.locator(".sam-code").inner_text()
        assert not notebook.evaluate_in_kernel("'slingshot' in adata.uns")

    hosts = {urlsplit(url.removeprefix("blob:")).netloc for url in notebook.requests if not url.startswith("data:")}
    assert hosts == {notebook.host}
    assert not notebook.errors


def assert_points_follow_the_kernel(notebook):
    notebook.wait_until_drawn()
    expected = notebook.evaluate_in_kernel("explorer.session.picture.coloring.codes.tolist()")
    assert notebook.evaluate_in_plot("api.get('points').map(p => p[2])") == expected


@pytest.mark.parametrize("frontend", ["jupyterlab", "notebook"])
def test_slow_start_keys_and_export(frontend, tmp_path):
    pytest.importorskip(frontend)
    adata = sam.datasets.branching(300, 100)
    sam.tl.sam(adata)
    adata.write_h5ad(tmp_path / "cells.h5ad")

    with harness["open_notebook"](tmp_path, CELL, frontend=frontend, init_script=SLOW_START) as notebook:
        explorer, genes = notebook.explorer, notebook.explorer.locator(".sam-genes option")
        assert notebook.page.evaluate("window.expiredTimeoutCount") >= 2  # the plot and the bridge
        for index in range(2):
            genes.nth(index).click()
            expect(explorer.locator(".sam-legend")).to_contain_text(f"{genes.nth(index).inner_text().split()[-1]} ")
            assert_points_follow_the_kernel(notebook)

        # In command mode, "d d" deletes the cell, "x" cuts it, "b" adds one and "m" makes it Markdown.
        for control in (explorer.locator(".sam-genes select"), notebook.find_control("Average genes over neighbours")):
            control.focus()
            notebook.page.keyboard.type("bddxm")
        notebook.wait_until_drawn()
        assert notebook.page.evaluate("jupyterapp.shell.currentWidget.content.widgets.map(c => c.model.type)")[:3] in (
            ["code"],
            ["code", "code"],  # running the last cell may append an empty one
        )
        expect(explorer).to_be_visible()

        with notebook.page.expect_download() as download:
            notebook.press_button("Export gene weights")
        assert download.value.suggested_filename == "gene_weights.csv"
        assert_same(pd.read_csv(download.value.path()), sam.get.gene_weights(adata), rtol=1e-6)
    assert not notebook.errors


def test_lineages_hierarchy_and_saving(tmp_path):
    adata = sam.datasets.branching(400, 100)
    sam.tl.sam(adata, key_added="fit")
    adata.obs["coarse"] = adata.obs["cluster"].mask(np.arange(400) < 5)
    sam.tl.rsec_merge(adata, "coarse", use_rep="X_fit", cutoff=0.012, assign=False)
    root = adata.obs["rsec"].cat.categories[-1]
    sam.tl.slingshot(adata, "rsec", use_rep="X_fit", start=root)
    adata.write_h5ad(tmp_path / "cells.h5ad")

    with harness["open_notebook"](tmp_path, CELL) as notebook:
        explorer, evaluate = notebook.explorer, notebook.evaluate_in_kernel
        status, paths = explorer.locator(".sam-status"), explorer.locator(".sam-paths")

        # The controls show the stored values, and other clusters outdate the lineages.
        notebook.open_tab("Lineages")
        expect(notebook.find_control("Root")).to_have_value(root)
        expect(paths).to_contain_text(f"Lineage 1: {root}")
        notebook.open_tab("Clusters")
        expect(explorer.locator(".widget-readout")).to_have_text("0.012")
        notebook.find_control("At most").fill("2")
        notebook.find_control("At most").press("Enter")
        expect(explorer).to_contain_text("2 clusters, by the test")
        assert evaluate("int(explorer.to_adata().obs['rsec'].isna().sum())") >= 5
        expect(paths).to_have_text("")

        notebook.open_tab("Lineages")
        notebook.wait_until_drawn()
        earliest = int(adata.obs["true_time"].argmin())
        notebook.click_point(earliest)
        notebook.press_button("Find lineages from the clicked cell")
        expect(paths).to_contain_text("Lineage 2")
        pseudotime = evaluate("explorer.to_adata().obs['slingshot_pseudotime'].tolist()")
        assert np.corrcoef(pseudotime, adata.obs["true_time"])[0, 1] > 0.8
        notebook.press_button("Rank genes")
        with notebook.page.expect_download() as download:
            notebook.press_button("Export lineage genes")
        notebook.wait_until_drawn()
        explorer.screenshot(path=Path(os.environ.get("SCREENSHOTS", tmp_path)) / "7-root-cell.png")

        notebook.open_tab("Save")
        overwrite = notebook.find_control("Overwrite")
        overwrite.check()
        notebook.press_button("Save coloured column")
        expect(status).to_contain_text("needs a name")
        expect(overwrite).not_to_be_checked()
        overwrite.check()
        explorer.get_by_role("button", name="Save results to adata").dblclick()
        assert evaluate("sam.get.lineage_genes(adata)['names'].tolist()") == list(
            pd.read_csv(download.value.path())["names"]
        )
        expect(status).to_have_text("Saved the results in adata.")

        # Nested subsets: neither a save nor Back loses a result without asking.
        evaluate("setattr(explorer.panels['Sam'].umap, 'value', False)")
        for n_cells in (300, 150):
            evaluate(f"setattr(explorer, 'selection', range({n_cells}))")
            notebook.press_button("Rerun SAM on these cells")
            notebook.open_tab("Clusters")
            notebook.press_button("HDBSCAN")
            expect(explorer.locator(".sam-legend")).to_contain_text("hdbknn")
            expect(explorer.locator(".sam-breadcrumb")).to_contain_text(f"› {n_cells} cells")
        expect(paths).to_have_text("")
        notebook.open_tab("Save")
        notebook.find_control("as").fill("hdbknn")
        notebook.press_button("Save coloured column")
        expect(status).to_contain_text("exists")
        notebook.press_button("Back")
        expect(status).to_contain_text("would discard")
        notebook.press_button("Discard and go back")
        expect(explorer.locator(".sam-breadcrumb")).to_have_text("400 cells › 300 cells")

        evaluate("setattr(explorer.session.workspace, 'adata', adata[:])")  # as if opened on a view
        notebook.press_button("Save coloured column")
        expect(status).to_contain_text("is a view")
    assert not notebook.errors
