import re

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers import FORMATS, assert_same, simulate_cell_types, write_and_read

import scanpy_sam as sam
from scanpy_sam._anndata import FORMAT, PROVENANCE_KEY, Outputs, Source, get_source


def write_columns(adata, keys, key_added=None, **options):
    out = Outputs(adata, "step", key_added, **options)
    out.obs = {key: np.arange(adata.n_obs) for key in keys}
    return out.write(Source("counts", "log", 2.0, "cosine"))


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_rerun_removes_only_what_it_wrote(tmp_path, file_format):
    adata = simulate_cell_types(20, 70)
    adata.obs["time_9"] = 1
    write_columns(adata, ["time_1", "time_2"])
    write_columns(adata, ["other_1"], "other")
    adata = write_and_read(adata, tmp_path, file_format)
    write_columns(adata, ["time_1"])
    assert set(adata.obs) == {"type", "time_9", "time_1", "other_1"}
    assert get_source(adata, "obs", "other_1") == Source("counts", "log", 2.0, "cosine")


def test_a_failed_write_is_undone():
    adata = simulate_cell_types(20, 70)
    write_columns(adata, ["a", "b"])
    before = adata.copy()
    out = Outputs(adata, "step")
    out.obs["a"], out.obs["c"], out.obsm["wrong"] = np.ones(20), np.ones(20), np.ones((3, 3))
    with pytest.raises(ValueError, match="shape"):
        out.write()
    assert_same(adata, before)


def test_copies_and_views_leave_the_original_alone():
    adata = simulate_cell_types(20, 70)
    before, view = adata.copy(), adata[:5]
    assert "a" in write_columns(adata, ["a"], copy=True).obs
    write_columns(view, ["a"])
    assert "a" in view.obs
    assert_same(adata, before)


def test_two_steps_cannot_share_a_record():
    adata = simulate_cell_types(20, 70)
    first, second = Outputs(adata, "first", "x"), Outputs(adata, "second", "x")
    first.uns["x"], second.uns["x"] = 1, 2
    first.write()
    with pytest.raises(ValueError, match="would overwrite"):
        second.write()
    assert adata.uns["x"] == 1


def test_a_later_format_is_refused():
    adata = simulate_cell_types(20, 70)
    adata.uns[PROVENANCE_KEY] = {"format": FORMAT + 1}
    with pytest.raises(ValueError, match="Upgrade"):
        write_columns(adata, ["a"])


def write_everything(adata, seed=0, keys=("mine",)):
    rng, out = np.random.default_rng(seed), Outputs(adata, "step")
    for key in keys:
        out.obs[key] = pd.Categorical(rng.integers(3, size=adata.n_obs).astype(str))
        out.var[key] = rng.random(adata.n_vars)
        out.obsm[key] = rng.random((adata.n_obs, 4))
        out.varm[key] = pd.DataFrame({"value": rng.random(adata.n_vars)}, adata.var_names)
        out.obsp[key] = sp.csr_matrix(rng.random((adata.n_obs, adata.n_obs)).round(1))
        out.layers[key] = adata.X * rng.random()
        out.uns[key] = {"values": rng.random(3), "names": ["a", "b"], "nothing": None}
    out.write()
    return adata


def rename_cells(adata):
    adata.obs_names = "sample_" + adata.obs_names
    return adata


def densify_layer(adata):
    adata.layers["mine"] = adata.layers["mine"].toarray().astype(np.float64)
    return adata


CONVERSIONS = {
    "none": lambda adata: adata,
    "subset": lambda adata: adata[:5:-1, ::2].copy(),
    "renamed": rename_cells,
    "dense": densify_layer,
}
EDITS = {
    "obs": lambda column: column.where(column.index != column.index[10], "0" if column.iloc[10] != "0" else "1"),
    "var": lambda column: column * 2,
    "obsm": np.negative,
    "varm": lambda table: table.assign(note=1),
    "obsp": lambda graph: graph * 2,
    "layers": lambda layer: layer.log1p(),
    "uns": lambda record: record | {"note": "checked"},
}


@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_converted_outputs_are_still_replaced_and_removed(conversion, tmp_path):
    adata = write_and_read(CONVERSIONS[conversion](write_everything(simulate_cell_types(30, 70))), tmp_path, "h5ad")
    write_everything(adata.copy(), 1)
    write_everything(adata, 1, ["other"])
    assert [slot for slot in EDITS if "mine" in getattr(adata, slot)] == []


@pytest.mark.parametrize("conversion", ["none", "subset", "renamed"])
@pytest.mark.parametrize("slot", EDITS)
def test_an_edited_output_is_neither_replaced_nor_removed(slot, conversion):
    adata = write_everything(simulate_cell_types(30, 70))
    getattr(adata, slot)["mine"] = EDITS[slot](getattr(adata, slot)["mine"])
    adata = CONVERSIONS[conversion](adata)
    before = adata.copy()
    with pytest.raises(ValueError, match=rf"adata\.{slot}\['mine'\], which has been edited"):
        write_everything(adata, 1)
    assert_same(adata, before)
    write_everything(adata, 1, ["other"])
    assert [name for name in EDITS if "mine" in getattr(adata, name)] == [slot]
    assert_same(getattr(adata, slot)["mine"], getattr(before, slot)["mine"])


def test_a_foreign_value_is_replaced_only_under_the_named_key():
    adata = simulate_cell_types(20, 70)
    with pytest.raises(ValueError, match=r"adata\.obs\['type'\], which is not recorded"):
        write_columns(adata, ["type"], "other")
    write_columns(adata, ["type"], "type")
    assert list(adata.obs["type"]) == list(range(20))


def test_one_statement_resolves_all_conflicts_after_concat():
    parts = [write_everything(simulate_cell_types(20, 70), seed, ["first", "second"]) for seed in (0, 1)]
    adata = ad.concat(parts, index_unique="-", merge="first")
    with pytest.raises(ValueError, match=r"ad\.concat") as error:
        write_everything(adata, 2, ["first", "second"])
    exec(re.search("`(del .+)`", str(error.value))[1], {"adata": adata})
    write_everything(adata, 2, ["first", "second"])
    assert "type" in adata.obs


@pytest.mark.parametrize("merge", [None, "same"])
def test_sam_runs_again_after_concat(merge):
    adata = sam.tl.sam(simulate_cell_types(60, 70), copy=True)
    adata = ad.concat([adata[:20], adata[30:]], merge=merge)
    expected = sam.tl.sam(ad.AnnData(adata.X), copy=True)
    sam.tl.sam(adata)
    assert_same(adata.obsm["X_pca"], expected.obsm["X_sam"])
    assert_same(adata.varm["PCs"], expected.varm["PCs"])


def test_a_format_1_column_is_protected_after_migration():
    adata = simulate_cell_types(20, 70)
    adata.obs["old"] = 1
    adata.uns[PROVENANCE_KEY] = {"format": 1, "outputs": np.array([["obs", "old", "step:", *[""] * 5]], object)}
    Outputs(adata, "other").write()
    adata.obs["old"] = "curated"
    write_columns(adata, ["new"])
    assert (adata.obs["old"] == "curated").all()


def test_a_format_1_record_is_migrated():
    adata = simulate_cell_types(20, 70)
    adata.obs["old"] = adata.obs["kept"] = 1
    rows = [["obs", "old", "step:", *[""] * 5], ["obs", "kept", "other:", "counts", "log", "2.0", "", "log"]]
    adata.uns[PROVENANCE_KEY] = {"format": 1, "outputs": np.array(rows, object)}
    write_columns(adata, ["new"])
    assert (adata.uns[PROVENANCE_KEY]["format"], set(adata.obs)) == (2, {"type", "kept", "new"})
    assert get_source(adata, "obs", "kept") == Source("counts", "log", 2.0, looked_like="log")
