"""Which matrix is read, and in which units, on objects as users have them."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from helpers import simulate_cell_types, to_dense

from scanpy_sam import _anndata, _matrix
from scanpy_sam._anndata import Source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

ADATA = simulate_cell_types(240, 300)
COUNTS = to_dense(ADATA.X)


def normalize(counts, target=None):
    totals = counts.sum(axis=1, keepdims=True)
    return counts / totals * (target or np.median(totals))


LOGS = np.log1p(normalize(COUNTS))


def build(values, **slots):
    return ad.AnnData(values, obs=ADATA.obs.copy(), var=ADATA.var.copy(), **slots)


def read_logs(adata, **options):
    return _matrix.load_dense(_anndata.read_expression(adata, need="log", out_of_core=True, **options).matrix)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def apply_pearson_residuals(adata):
    adata.X = COUNTS.copy()
    sc.experimental.pp.normalize_pearson_residuals(adata)
    adata.X = np.nan_to_num(adata.X)


def scale_without_record(adata):
    sc.pp.scale(adata, zero_center=False, max_value=10)
    adata.var = adata.var[[]]


def regress_out(adata):
    design = np.column_stack([np.ones(len(LOGS)), COUNTS.sum(axis=1)])
    adata.X = LOGS - design @ np.linalg.lstsq(design, LOGS)[0]


SCALINGS = {
    "scale": sc.pp.scale,
    "clipped": lambda adata: sc.pp.scale(adata, max_value=3),
    "not_centered": lambda adata: sc.pp.scale(adata, zero_center=False),
    "not_centered_clipped": lambda adata: sc.pp.scale(adata, zero_center=False, max_value=4),
    "not_centered_unrecorded": scale_without_record,
    "regressed": regress_out,
    "pearson": apply_pearson_residuals,
}


@pytest.mark.parametrize("scaling", SCALINGS)
def test_scaled_x_gives_way_to_raw_or_counts_or_raises(scaling, caplog):
    adata = build(LOGS.copy(), uns={"log1p": {"base": None}})
    SCALINGS[scaling](adata)
    with pytest.raises(ValueError, match="scaled or regressed"):
        read_logs(adata)
    assert_close(read_logs(adata, units="log"), adata.X)
    adata.layers["counts"] = COUNTS
    assert_close(read_logs(adata), LOGS)
    assert "adata.layers['counts'] is read" in caplog.text
    del adata.layers["counts"]
    adata.raw = build(sp.csr_matrix(LOGS))
    assert_close(read_logs(adata[:, 199::-1]), LOGS[:, 199::-1])
    assert "adata.raw.X is read" in caplog.text


def test_restored_and_corrected_logarithms_are_not_scaled():
    adata = build(LOGS.round(2))
    sc.pp.scale(adata)
    adata.X = LOGS.round(2)
    assert_close(read_logs(adata), LOGS.round(2))
    corrected = LOGS + np.random.default_rng(0).normal(0, 0.1, (2, 300))[np.arange(240) % 2]
    assert_close(read_logs(build(corrected)), corrected)


def test_counts_in_raw_keep_the_library_sizes_of_all_genes():
    adata = build(LOGS, raw=build(COUNTS))[:, :50]
    expression = _anndata.read_expression(adata, need="counts")
    assert_close(_matrix.load_dense(expression.matrix), COUNTS[:, :50])
    assert_close(expression.library_sizes, COUNTS.sum(axis=1))
    assert_close(read_logs(adata[:, :40], inherit=expression.source), LOGS[:, :40])


@pytest.mark.parametrize("layers", [{"counts": COUNTS, "spliced": COUNTS // 2}, {"data": LOGS}, {"matrix": COUNTS}])
def test_layers_stand_in_for_absent_x(layers):
    assert_close(read_logs(build(None, layers=layers)), LOGS)


def test_absent_x_with_unclear_layers_raises():
    with pytest.raises(ValueError, match=r"layer=.*'spliced', 'unspliced'"):
        read_logs(build(None, layers={"spliced": COUNTS, "unspliced": COUNTS}))


def test_a_missing_inherited_layer_gives_way_to_x():
    assert_close(read_logs(build(LOGS), inherit=Source("counts", "counts")), LOGS)


@pytest.mark.parametrize("storage", ["dense", "csr", "backed", "dask"])
@pytest.mark.parametrize("base", [np.e, 2])
def test_logarithms_of_counts_are_normalized(base, storage, tmp_path):
    values = (np.log1p(COUNTS) / np.log(base)).astype(np.float32)
    adata = build(values if storage == "dense" else sp.csr_matrix(values))
    if storage == "dask":
        adata.X = pytest.importorskip("dask.array").from_array(adata.X, chunks=(100, -1))
    if storage == "backed":
        adata.write_h5ad(tmp_path / "data.h5ad")
        adata = ad.read_h5ad(tmp_path / "data.h5ad", backed="r")
    assert_close(read_logs(adata), LOGS)
    assert_close(read_logs(adata, units="log"), values)


def correct_ambient(counts, method):
    rng = np.random.default_rng(0)
    if method == "soupx":
        return np.maximum(counts - 0.1 * counts.sum(axis=1, keepdims=True) * counts.sum(axis=0) / counts.sum(), 0)
    if method == "per_cell":
        return counts * rng.uniform(0.75, 1, (len(counts), 1))
    if method == "multi_mapping":
        return counts + (rng.random(counts.shape) < 0.1) * rng.random(counts.shape)
    return counts * rng.beta(*{"decontx": (18, 2), "heavy": (5, 3)}[method], counts.shape)


@pytest.mark.parametrize("maximum", [12, 18, 1000])
@pytest.mark.parametrize("method", ["soupx", "decontx", "heavy", "per_cell", "multi_mapping"])
def test_fractional_counts_are_counts_and_their_logarithms_are_not(method, maximum):
    counts = correct_ambient(np.minimum(COUNTS, maximum), method)
    assert _anndata.read_expression(build(counts), need="any").source.units == "counts"
    logs = np.log1p(normalize(counts))[:, :200]
    assert _anndata.read_expression(ad.AnnData(logs), need="any").source.units == "log"


@pytest.mark.parametrize("method", ["soupx", "decontx", "heavy", "per_cell"])
def test_deep_fractional_counts_are_counts_unless_normalized(method):
    rng = np.random.default_rng(0)
    means = np.outer(rng.lognormal(0, 0.3, 240), 1000 * (rng.gamma(0.8, 1.5, 300) + 0.02))
    counts = correct_ambient(rng.poisson(means), method)
    assert _anndata.read_expression(build(counts), need="any").source.units == "counts"
    assert _anndata.read_expression(ad.AnnData(normalize(counts)[:, :200]), need="any").source.units == "linear"


@pytest.mark.parametrize("base", [np.e, 2])
@pytest.mark.parametrize("method", ["soupx", "decontx"])
def test_logarithms_of_fractional_counts_are_normalized(method, base):
    counts = correct_ambient(COUNTS, method)
    assert_close(read_logs(build(np.log1p(counts) / np.log(base))), np.log1p(normalize(counts)))


def test_a_layer_of_shallow_fractional_counts_is_found_beside_logarithms():
    counts = correct_ambient(np.minimum(COUNTS, 12), "heavy")
    adata = build(np.log1p(normalize(counts)), layers={"counts": counts}, uns={"log1p": {"base": None}})
    assert _anndata.read_expression(adata, need="counts").source.layer == "counts"


UNITS = {
    "counts": COUNTS,
    "linear": normalize(COUNTS, 1e4),
    "log": np.log1p(normalize(COUNTS, 1e4)),
    "log2": np.log2(1 + normalize(COUNTS, 1e4)),
    "log_cpm": np.log1p(normalize(COUNTS, 1e6)),
    "log_counts": np.log1p(COUNTS),
    "rounded_log": LOGS.round(2),
    "scaled": (LOGS - LOGS.mean(axis=0)) / LOGS.std(axis=0).clip(1e-6),
}


@pytest.mark.parametrize("boundary", [120, 230])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        *(("counts", other) for other in ("linear", "log", "log_counts", "rounded_log", "scaled")),
        *(("log", other) for other in ("counts", "linear", "log2", "log_cpm", "log_counts", "scaled")),
    ],
)
def test_mixed_units_raise(first, second, boundary):
    values = np.vstack([UNITS[first][:boundary], UNITS[second][boundary:]]).astype(np.float32)
    with pytest.raises(ValueError, match="different units"):
        read_logs(build(sp.csr_matrix(values)))


def test_samples_normalized_to_their_own_medians_are_put_on_one_scale():
    values = np.log1p(np.vstack([normalize(COUNTS[:100], 300), normalize(COUNTS[100:], 900)]))
    assert_close(read_logs(build(values)), np.log1p(normalize(COUNTS, 900)))


def test_an_unknown_base_is_reported(caplog):
    read_logs(build(LOGS))
    read_logs(build(LOGS.round(1), uns={"log1p": {"base": 2}}))
    assert "base" not in caplog.text
    read_logs(build(LOGS.round(1)))
    assert "base of the logarithms in adata.X cannot be inferred" in caplog.text


@pytest.mark.parametrize("is_logged", [False, True])
@pytest.mark.parametrize("feature_types", [("Gene Expression", "Antibody Capture"), ("GEX", "ADT")])
def test_other_modalities_stay_out(feature_types, is_logged):
    values = np.hstack([COUNTS, np.random.default_rng(0).poisson(np.arange(240)[:, None], (240, 4))])
    var = pd.DataFrame({"feature_types": np.repeat(feature_types, [300, 4])}, [f"g{index}" for index in range(304)])
    adata = ad.AnnData(sp.csr_matrix(np.log1p(normalize(values, 1e4)) if is_logged else values), var=var)
    logs = read_logs(adata)
    assert_close(normalize(np.expm1(logs[:, :300]), 1), normalize(COUNTS, 1))
    assert np.ptp(np.expm1(logs).sum(axis=1)) < 0.1
    assert not logs[:, 300:].any()
    assert _anndata.read_gene_mask(adata, None).sum() == 300
    assert _anndata.read_gene_mask(adata[:, 300:], None).all()
