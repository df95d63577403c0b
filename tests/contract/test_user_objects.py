"""Every public function on objects as users have them, and the rule that nothing of theirs is lost."""

import json
from contextlib import suppress

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from contract.calls import (
    CALLS,
    READERS,
    WRITERS,
    get_analyzed,
    get_expected,
    get_outcome,
    has_parameter,
    prepare_input,
    run_call,
)
from contract.test_contract import ROUNDING, assert_unchanged, drop_matrices, get_contents, is_same, list_functions_with
from helpers import assert_same, to_dense

import scanpy_sam as sam
from scanpy_sam import _anndata

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MATRIX_WRITERS = [name for name in WRITERS if has_parameter(name, "units")]
SCANPY_KEYS = r"highly_variable.*|means|dispersions.*|X_pca|PCs|pca|hvg|log1p|neighbors|distances|connectivities"
SCANPY_KEYS += r"|rank_genes_groups|dendrogram_.*|.*_colors|scanpy_sam"


def get_aligned_results(name, result):
    """What the call added to obs, var and obsm."""
    before = get_contents(prepare_input(name))
    return {
        (slot, key): to_dense(value)
        for (slot, key), value in get_contents(result).items()
        if slot in {"obs", "var", "obsm"} and (slot, key) not in before and key != "feature_types"
    }


def assert_same_results(name, actual):
    assert actual.shape == get_expected(name).shape
    assert_same(get_aligned_results(name, actual), get_aligned_results(name, get_expected(name)), **ROUNDING)


@pytest.mark.parametrize("location", ["raw", "layer", "log1p"])
@pytest.mark.parametrize("name", MATRIX_WRITERS)
def test_the_counts_are_found(name, location):
    adata = prepare_input(name)
    counts = adata.X.copy()
    if location == "raw":
        adata.raw = adata.copy()
        logs = np.log1p(counts.toarray())
        adata.X = (logs - logs.mean(axis=0)) / logs.std(axis=0).clip(1e-6)
    elif location == "layer":
        adata.layers["counts"], adata.X = counts, None
    else:
        adata.X = counts.log1p()
    before = adata.X
    assert_same_results(name, get_outcome(name, adata))
    if name == "pp.recipe_sam" and before is not None:
        assert_same(adata.layers["input"], before)


@pytest.mark.parametrize("name", [name for name in MATRIX_WRITERS if not CALLS[name].after])
def test_antibodies_change_no_result_for_cells(name):
    rna = prepare_input(name)
    antibodies = np.random.default_rng(0).poisson(np.where(rna.obs["cluster"] == "0", 900, 30)[:, None], (rna.n_obs, 3))
    var = pd.concat([rna.var, pd.DataFrame(False, ["CD3", "CD4", "CD8"], rna.var.columns)])
    var["feature_types"] = ["Gene Expression"] * rna.n_vars + ["Antibody Capture"] * 3
    results = []
    for values in (antibodies, antibodies[::-1] * 2):
        adata = ad.AnnData(sp.hstack([rna.X, values], "csr", np.float32), obs=rna.obs.copy(), var=var.copy())
        results.append(get_outcome(name, adata))
        assert list(adata.var_names[-3:]) == ["CD3", "CD4", "CD8"]
    assert_same(*(drop_matrices(result) for result in results), **ROUNDING)


@pytest.mark.parametrize("name", WRITERS)
def test_foreign_values_under_the_output_keys_survive(name):
    before = get_contents(prepare_input(name))
    added = [slot_key for slot_key in get_contents(get_expected(name)) if slot_key not in before]
    for slot in {slot for slot, _ in added}:
        keys = pd.Series([key for key_slot, key in added if key_slot == slot])
        for key in keys[~keys.str.fullmatch(SCANPY_KEYS)][:1]:
            adata = prepare_input(name)
            shape = np.shape(getattr(get_expected(name), slot)[key]) if slot in {"obsm", "varm"} else ()
            value = {"uns": {"T cells": ["CD3E"]}, "layers": np.full(adata.shape, 0.5)}.get(slot, np.full(shape, 7.0))
            getattr(adata, slot)[key] = sp.eye(adata.n_obs, format="csr") if slot == "obsp" else value
            expected = adata.copy()
            with suppress(ValueError):
                run_call(name, adata)
                expected = expected[adata.obs_names, adata.var_names]
            assert_same(getattr(adata, slot)[key], getattr(expected, slot)[key], path=f"{slot}[{key!r}]")


@pytest.mark.parametrize("name", [name for name in WRITERS if has_parameter(name, "key_added")])
def test_the_counts_are_never_replaced(name):
    if any(slot == "layers" for slot, _ in get_contents(get_expected(name)).keys() - get_contents(prepare_input(name))):
        adata = prepare_input(name)
        adata.layers["umis"] = adata.X.copy()
        with suppress(ValueError):
            run_call(name, adata, key_added="umis")
        assert_same(adata.layers["umis"], adata.X)


@pytest.mark.parametrize("name", WRITERS)
def test_the_call_is_recorded(name):
    function, version, seed, arguments = get_expected(name).uns["scanpy_sam"]["calls"][-1]
    assert (function, version[0].isdigit()) == (name.partition(".")[2], True)
    assert seed == ("0" if has_parameter(name, "rng") else "")
    assert CALLS[name].options.items() <= json.loads(arguments).items()


def test_a_random_seed_is_recorded_and_repeats_the_result():
    first = get_outcome("tl.sam", prepare_input("tl.sam"), rng=None, init="random")
    seed = json.loads(first.uns["scanpy_sam"]["calls"][-1][2])
    assert_same(get_outcome("tl.sam", prepare_input("tl.sam"), rng=seed, init="random"), first)


@pytest.mark.parametrize("name", [name for name in list_functions_with("mask_var") if name in WRITERS])
def test_a_series_mask_is_aligned_by_index(name):
    mask = pd.Series(np.arange(60) < 45, prepare_input(name).var_names)
    expected = get_outcome(name, prepare_input(name), mask_var=mask.to_numpy())
    longer = pd.concat([mask, pd.Series({"other": True})]).iloc[::-1]
    assert_same(get_outcome(name, prepare_input(name), mask_var=longer), expected)


@pytest.mark.parametrize("name", list_functions_with("batch_key"))
def test_batch_key_takes_several_columns(name):
    results = []
    for batch_key in ("both", ["first", "obs.second"]):
        adata = prepare_input(name)
        codes = np.arange(adata.n_obs) % 4
        adata.obs["first"], adata.obs["second"] = codes // 2, codes % 2
        adata.obs["both"] = [f"{code // 2}, {code % 2}" for code in codes]
        result = get_outcome(name, adata, batch_key=batch_key)
        is_drawing = isinstance(result, dict)
        results.append(get_aligned_results(name, result) if not is_drawing else result["numbers 0"])
    assert_same(*results)


@pytest.fixture(scope="module")
def lazy_path(tmp_path_factory):
    pytest.importorskip("xarray")
    path = tmp_path_factory.mktemp("lazy") / "analyzed.h5ad"
    get_analyzed().copy().write_h5ad(path)
    return path


@pytest.mark.parametrize("name", ["get.markers", "get.smoothed", "pl.slingshot_curves", "tl.hdbknn", "tl.markers"])
def test_a_read_lazy_object_equals_memory(name, lazy_path):
    actual, expected = get_outcome(name, ad.experimental.read_lazy(lazy_path)), get_outcome(name, get_analyzed().copy())
    if name in WRITERS:
        actual, expected = ({"obs": each.obs, "uns": each.uns} for each in (actual, expected))
    assert_same(actual, expected, **ROUNDING)


@pytest.mark.parametrize("options", [{}, {"metric": "euclidean"}, {"metric": "correlation", "key_added": "other"}])
def test_an_embedding_keeps_its_metric_after_concat(options):
    adata = get_outcome("tl.sam", prepare_input("tl.sam"), **options)
    key = f"X_{options.get('key_added', 'sam')}"
    merged = ad.concat([adata[:80], adata[80:]])
    assert _anndata.read_embedding(merged, key).metric == _anndata.read_embedding(adata, key).metric


def test_accessors_name_their_slots():
    accessor = pytest.importorskip("anndata.acc").A
    adata = prepare_input("tl.sam")
    adata.layers["mine"], adata.obsm["mine"], adata.X = adata.X, adata.X.toarray()[::-1], adata.X[::-1]
    expected = sam.tl.sam(adata, layer="mine", batch_key="batch", mask_var="flat", copy=True)
    for use, batch, mask in [
        ("layers.mine", "obs.batch", "var.flat"),
        (accessor.layers["mine"], accessor.obs["batch"], accessor.var["flat"]),
    ]:
        assert_same(sam.tl.sam(adata, use=use, batch=batch, mask=mask, copy=True), expected)
    for function in (sam.tl.sam, sam.pp.highly_variable_genes):
        with assert_unchanged(adata), pytest.raises(ValueError, match=r"refers to adata\.obsm"):
            function(adata, use=accessor.obsm["mine"])
    by_key = sam.tl.hdbknn(expected, use_rep="mine", copy=True)
    assert_same(sam.tl.hdbknn(expected, use=accessor.obsm["mine"], copy=True), by_key)


def test_an_explicit_none_reads_x_and_the_default_follows_the_embedding():
    adata = prepare_input("tl.sam")
    adata.layers["mine"] = adata.X[::-1]
    sam.tl.sam(adata, layer="mine")
    by_default = sam.get.smoothed(adata, ["gene0"])
    assert_same(by_default, sam.get.smoothed(adata, ["gene0"], layer="mine"))
    assert not is_same(by_default, sam.get.smoothed(adata, ["gene0"], layer=None))


def test_markers_of_scanpys_scaled_example_have_the_true_fractions():
    adata = sc.datasets.pbmc68k_reduced()
    sam.tl.markers(adata, "bulk_labels")
    is_detected = to_dense(adata.raw[:, "CD79A"].X).ravel() > 0
    row = sam.get.markers(adata, "CD19+ B").set_index("names").loc["CD79A"]
    assert row["pct_nz_reference"] == pytest.approx(is_detected[adata.obs["bulk_labels"] != "CD19+ B"].mean())


@pytest.mark.skipif(not hasattr(getattr(sc, "Preset", None), "ScanpyV2Preview"), reason="needs Scanpy 1.13")
@pytest.mark.parametrize("name", [*(name for name in READERS if name.startswith("pl.")), "tl.hdbknn", "tl.rsec"])
def test_scanpys_preview_preset_changes_nothing(name, monkeypatch):
    expected, adata = get_expected(name), prepare_input(name)
    # Setting it properly requires the preset's optional packages, which its plots import.
    monkeypatch.setitem(vars(sc.settings), "preset", sc.Preset.ScanpyV2Preview)
    assert_same(get_outcome(name, adata), expected)
    if name in WRITERS:
        adata = prepare_input("tl.sam")
        adata.obsm["pca"] = expected.obsm["X_sam"]
        assert get_outcome(name, adata).obs[name.partition(".")[2]].nunique() >= 1


@pytest.mark.parametrize("side", ["query", "reference"])
def test_projection_matches_ids_with_symbols(side):
    objects = {"query": prepare_input("tl.project"), "reference": get_analyzed(reference=True).copy()}
    objects[side].var["feature_name"] = objects[side].var_names
    objects[side].var_names = [f"ENSG{index}" for index in range(objects[side].n_vars)]
    result = get_outcome("tl.project", objects["query"], reference=objects["reference"])
    assert_same(result.obsm["X_sam"], get_expected("tl.project").obsm["X_sam"], **ROUNDING)
