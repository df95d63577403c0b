"""The rules of docs/conventions.md, for every public function."""

import inspect
import logging
import os
import random
import sys
import threading
import warnings
from contextlib import contextmanager, suppress
from functools import cache
from itertools import product
from pathlib import Path

import anndata as ad
import matplotlib as mpl
import matplotlib.pyplot as plt
import numba
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
import threadpoolctl
from contract import support
from contract.calls import (
    CALLS,
    DOWNLOADS,
    ON_ADATA,
    READERS,
    WRITERS,
    get_analyzed,
    get_expected,
    get_outcome,
    has_parameter,
    list_public_names,
    prepare_input,
    run_call,
    simulate_counts,
)
from helpers import FORMATS, STORAGE, assert_same, list_devices, to_dense, write_and_read
from zarr.storage import MemoryStore

from scanpy_sam import _parallel

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # results on so few cells raise warnings

SLOTS = ("obs", "var", "obsm", "varm", "obsp", "layers", "uns")
DOWNSTREAM = [name for name in ON_ADATA if name in READERS or CALLS[name].after]
ROUNDING = {"rtol": 1e-3, "atol": 1e-4}
BAD_OPTIONS = {
    **dict.fromkeys(["layer", "units", "use_rep", "basis", "groupby", "batch_key", "mask_var"], "absent"),
    **dict.fromkeys(["key", "gam_key", "neighbors_key"], "absent"),
    "key_added": "a/b",
    "n_jobs": 0,
    "rng": -1,
}


def list_functions_with(option):
    return [name for name in CALLS if has_parameter(name, option)]


def get_contents(adata):
    return {(slot, key): value for slot in SLOTS for key, value in getattr(adata, slot).items() if key is not None}


def convert_matrices(adata, convert):
    """Store X and every layer in another way."""
    converted = convert(to_dense(adata.X))
    adata.X = None
    adata.X = converted
    for key in [key for key in adata.layers if key is not None]:
        adata.layers[key] = convert(to_dense(adata.layers[key]))
    return adata


@contextmanager
def assert_unchanged(adata):
    before = adata.copy()
    yield
    assert_same(adata, before)


def is_same(left, right):
    try:
        assert_same(left, right)
    except AssertionError:
        return False
    return True


def test_every_public_function_is_in_the_table():
    assert sorted([*CALLS, *DOWNLOADS]) == sorted(list_public_names())


# One plain call


def get_global_state():
    return {
        "random": (random.getstate(), repr(np.random.get_state())),  # noqa: NPY002
        "numpy": (np.geterr(), np.get_printoptions()),
        "warnings": list(warnings.filters),
        "logging": [(log.level, list(log.handlers)) for log in map(logging.getLogger, [None, "scanpy_sam"])],
        "matplotlib": dict(mpl.rcParams),
        "scanpy": [getattr(sc.settings, name) for name in ("verbosity", "n_jobs", "autoshow")],
        "threads": ([pool["num_threads"] for pool in get_thread_pools().info()], numba.get_num_threads()),
        "left running": [thread for thread in threading.enumerate() if thread.name.startswith("scanpy_sam")],
        "process": (dict(os.environ), os.getcwd(), sys.stdout, sys.stderr),
    }


get_thread_pools = cache(threadpoolctl.ThreadpoolController)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_repeats_and_leaves_no_trace(name, capsys, tmp_path, monkeypatch):
    first, adata = get_expected(name), prepare_input(name)  # this has also imported what the call needs
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        get_global_state()  # asking Numba for its threads starts them
        before = get_global_state()
        second = get_outcome(name, adata)
        assert get_global_state() == before
    forbidden = (DeprecationWarning, PendingDeprecationWarning, FutureWarning, RuntimeWarning)
    # Not of our making: gseapy's use of pandas, and Scanpy 1.11's of Matplotlib.
    caught = [w for w in caught if not {"gseapy", "scatterplots.py"} & set(Path(w.filename).parts)]
    assert [str(warning) for warning in caught if issubclass(warning.category, forbidden)] == []
    assert not capsys.readouterr().out
    assert not list(tmp_path.iterdir())
    assert_same(second, first)
    if name not in WRITERS:
        assert_same(adata, get_analyzed())


@pytest.mark.parametrize("name", [*list_functions_with("n_jobs"), "metrics.stability"])
def test_one_and_two_threads_agree(name, monkeypatch):
    """So few cells would mostly be one chunk, which no second thread sees. So chunks are made small."""
    one, two, split_range = prepare_input(name), prepare_input(name), _parallel.split_range
    monkeypatch.setattr(_parallel, "split_range", lambda n, size: split_range(n, min(size, n // 3 + 1)))
    assert_same(get_outcome(name, two, n_jobs=2), get_outcome(name, one, n_jobs=1))


# Storage


@cache
def is_matrix_reader(name):
    """Whether the call notices that every value is NaN, as it must if they matter."""
    adata = convert_matrices(prepare_input(name), lambda x: np.full_like(x, np.nan))
    before = adata.copy()
    try:
        result = get_outcome(name, adata)
    except ValueError as error:
        assert "NaN" in str(error) or "stale" in str(error)
        assert_same(adata, before)
        return True
    if name != "pl.gene_trends":  # it draws the stored curves without the cells
        assert_same(drop_matrices(result), drop_matrices(get_expected(name)))
    return name == "pl.gene_trends"


def drop_matrices(result):
    if not isinstance(result, ad.AnnData):
        return result
    return {slot_key: value for slot_key, value in get_contents(result).items() if slot_key[0] != "layers"}


def to_narrow_integers(x):
    return x.astype(np.uint8 if x.max() < 256 else np.uint16) if (x == x.round()).all() else x


def to_read_only(x):
    x = np.array(x)
    x.flags.writeable = False
    return x


@pytest.mark.parametrize("device", list_devices())
@pytest.mark.parametrize("name", [name for name in ON_ADATA if has_parameter(name, "device")])
def test_storage_does_not_matter_on_a_device(name, device):
    pytest.importorskip("torch")
    for kind, convert in {**STORAGE, "integers": to_narrow_integers, "frozen": to_read_only}.items():
        result = get_outcome(name, convert_matrices(prepare_input(name), convert), device=device)
        assert_same(result, get_expected(name), **ROUNDING, path=kind)


@pytest.mark.parametrize("name", ON_ADATA)
def test_storage_does_not_matter(name):
    kinds = {**STORAGE, "integers": to_narrow_integers, "frozen": to_read_only} if is_matrix_reader(name) else {}
    for kind, convert in kinds.items():
        if kind not in {"csr", "dense"}:  # the plain call is the first, and "frozen" is the second
            result = get_outcome(name, convert_matrices(prepare_input(name), convert))
            assert_same(result, get_expected(name), **ROUNDING, path=kind)


@pytest.mark.parametrize("name", ON_ADATA)
def test_a_view_works_and_its_parent_is_left_alone(name):
    parent = prepare_input(name)
    with assert_unchanged(parent):
        assert_same(get_outcome(name, parent[np.arange(parent.n_obs)]), get_expected(name), **ROUNDING)


@pytest.mark.parametrize("name", WRITERS)
def test_duplicate_names_do_not_matter(name):
    adata = prepare_input(name)
    adata.obs_names = [*adata.obs_names[:-1], adata.obs_names[-2]]
    adata.var_names = [*adata.var_names[:-1], adata.var_names[-2]]
    result = get_contents(get_outcome(name, adata))
    for (slot, key), value in get_contents(get_expected(name)).items():
        if slot != "uns":
            assert_same(*(to_dense(x) for x in (result[slot, key], value)), **ROUNDING, path=f"{slot}[{key!r}]")


@pytest.mark.parametrize(
    ("name", "storage"), [*product(ON_ADATA, ["backed"]), *product(list_functions_with("layer"), ["dask"])]
)
def test_lazy_storage_has_the_expected_outcome(name, storage, tmp_path):
    adata = prepare_input(name)
    if storage == "dask":
        convert_matrices(adata, lambda x: pytest.importorskip("dask.array").from_array(x, chunks=(100, -1)))
    else:
        ad.AnnData(adata.X).write_h5ad(tmp_path / "matrix.h5ad")
        parts = {slot: getattr(adata, slot) for slot in SLOTS}
        adata = ad.read_h5ad(tmp_path / "matrix.h5ad", backed="r")
        for slot, value in parts.items():
            setattr(adata, slot, value if slot in {"obs", "var"} else {k: v for k, v in value.items() if k is not None})
    if support.is_supported(name, storage):
        assert_same(drop_matrices(get_outcome(name, adata)), drop_matrices(get_expected(name)), **ROUNDING)
    else:
        with pytest.raises(ValueError, match="to_memory"):
            run_call(name, adata)


def test_the_documented_support_table_is_current():
    assert support.TABLE_PATTERN.findall(support.PAGE.read_text("utf-8")) == [support.format_support_table()]


# Errors and interrupts


@pytest.mark.parametrize("name", CALLS)
def test_a_bad_option_is_rejected_and_changes_nothing(name):
    adata, accepted = prepare_input(name), []
    with assert_unchanged(adata):
        for option, value in BAD_OPTIONS.items():
            with suppress(ValueError):
                if has_parameter(name, option):
                    run_call(name, adata, **{option: value})
                    accepted.append(option)
        assert not accepted
    assert not plt.get_fignums()


@pytest.mark.parametrize("name", [name for name in CALLS if CALLS[name].after])
def test_a_missing_step_is_a_value_error(name):
    adata = simulate_counts()
    with assert_unchanged(adata), pytest.raises(ValueError):
        run_call(name, adata)
    assert not plt.get_fignums()


@contextmanager
def trace_calls(callback):
    """Report each call that the package makes to itself, to anndata or to pandas, in this thread."""

    def handle_event(frame, event, _):
        if event != "call" or not frame.f_back or frame.f_code.co_flags & inspect.CO_GENERATOR:
            return
        caller, callee = (str(each.f_globals.get("__name__")) for each in (frame.f_back, frame))
        watched = callee.startswith(("scanpy_sam", "anndata", "pandas")) and callee != "scanpy_sam._parallel"
        if watched and caller.startswith("scanpy_sam"):
            callback()

    sys.setprofile(handle_event)
    try:
        yield
    finally:
        sys.setprofile(None)


def count_calls(name, adata, *, interrupt_at=None):
    count = 0

    def count_call():
        nonlocal count
        count += 1
        if count == interrupt_at:
            raise KeyboardInterrupt

    with trace_calls(count_call):
        run_call(name, adata, **{"n_jobs": 1} if has_parameter(name, "n_jobs") else {})
    return count


@pytest.mark.parametrize("name", ON_ADATA)
def test_an_interrupt_changes_nothing(name):
    get_expected(name)
    total, before = count_calls(name, prepare_input(name)), get_global_state()
    for call_index in (total // 2 + 1, total)[: 1 + (name in WRITERS)]:  # while computing, and at the last write
        adata = prepare_input(name)
        with assert_unchanged(adata), pytest.raises(KeyboardInterrupt):
            count_calls(name, adata, interrupt_at=call_index)
    assert get_global_state() == before


# What is written


@pytest.mark.parametrize("name", WRITERS)
def test_nothing_is_lost(name):
    before, after = prepare_input(name), get_expected(name)
    assert name.startswith("pp.filter_") == (after.shape != before.shape)
    before = before[after.obs_names, after.var_names]
    assert_same(after.layers["counts"] if name == "pp.recipe_sam" else after.X, before.X)
    assert_same(after.obs[simulate_counts().obs.columns], before.obs[simulate_counts().obs.columns])
    assert get_contents(before).keys() <= get_contents(after).keys()


def iterate_arrays(adata):
    """Every stored array. pandas guards its own."""
    for slot_key, value in {("X", ""): adata.X, **get_contents(adata)}.items():
        if sp.issparse(value) or isinstance(value, np.ndarray):
            yield slot_key, value.data if sp.issparse(value) else value


@pytest.mark.parametrize("name", list_functions_with("copy"))
def test_copy_returns_the_result_and_shares_no_matrix(name):
    adata = prepare_input(name)
    with assert_unchanged(adata):
        result = run_call(name, adata, copy=True)
    assert_same(result, get_expected(name))
    assert not [
        path
        for (path, a), (_, b) in product(iterate_arrays(result), iterate_arrays(adata))
        if np.may_share_memory(a, b)
    ]


@pytest.mark.parametrize("name", [name for name in WRITERS if not name.startswith("pp.filter_")])
def test_a_rerun_gives_the_same(name):
    assert_same(get_outcome(name, get_expected(name).copy()), get_expected(name))


@pytest.mark.parametrize("name", list_functions_with("key_added"))
def test_key_added_renames_every_output(name):
    adata = prepare_input(name)
    if name == "tl.slingshot_curves":  # it continues the run of that name
        run_call("tl.slingshot_lineages", adata, key_added="other")
    before = get_contents(adata.copy())
    after = get_contents(get_outcome(name, adata, key_added="other"))
    added = after.keys() - before.keys() - {("uns", "scanpy_sam")}
    assert added
    assert [key for _, key in added if "other" not in key] == []
    shared_records = {"scanpy_sam", "other", "gam" if name == "tl.lineage_genes" else None}
    for (slot, key), value in before.items():
        if key not in shared_records and name != "pp.filter_cells_qc":
            assert_same(after[slot, key], value, path=f"{slot}[{key!r}]")


@cache
def get_renamed_results(step):
    """The step's results under another name, and not under their own."""
    return get_outcome(step, prepare_input(step), key_added="other")


def drop_text(result):
    """Titles and labels may hold a key."""
    is_drawing = isinstance(result, dict) and "text 0" in result
    return {key: value for key, value in result.items() if key.startswith("numbers")} if is_drawing else result


@pytest.mark.parametrize("name", [name for name in READERS if CALLS[name].after])
def test_a_reader_finds_renamed_results(name):
    step = CALLS[name].after
    key = next(option for option in ("key", "gam_key", "neighbors_key") if has_parameter(name, option))
    keys = {key: "other"} | ({"second_key": "other_distances"} if has_parameter(name, "second_key") else {})
    actual, expected = get_outcome(name, get_renamed_results(step), **keys), get_outcome(name, get_expected(step))
    assert_same(drop_text(actual), drop_text(expected))


# Saving and subsetting


@pytest.fixture(scope="module", params=FORMATS)
def reloaded(request, tmp_path_factory):
    return write_and_read(get_analyzed(), tmp_path_factory.mktemp("saved"), request.param)


def test_all_results_survive_saving(reloaded):
    assert_same(reloaded, get_analyzed())


@pytest.mark.parametrize("name", WRITERS)
def test_each_result_survives_h5ad(name, tmp_path):
    assert_same(write_and_read(get_expected(name), tmp_path, "h5ad"), get_expected(name))


@pytest.mark.parametrize("name", WRITERS)
def test_each_result_survives_zarr(name):
    """Just what the call wrote, and to a store in memory, since zarr is slow with many small arrays."""
    written = ad.AnnData(obs=get_expected(name).obs[[]], var=get_expected(name).var[[]])
    before = get_contents(prepare_input(name))
    for (slot, key), value in get_contents(get_expected(name).copy()).items():
        if (slot, key) not in before or not is_same(value, before[slot, key]):
            getattr(written, slot)[key] = value
    store = MemoryStore()
    written.copy().write_zarr(store)
    assert_same(ad.read_zarr(store), written)


@cache
def get_unsaved_outcome(name):
    return get_expected(name) if name in READERS else get_outcome(name, get_analyzed().copy())


@pytest.mark.parametrize("name", DOWNSTREAM)
def test_saved_results_serve_as_before(name, reloaded):
    assert_same(get_outcome(name, reloaded.copy()), get_unsaved_outcome(name))


def get_subset_view(axis):
    """A view, in another order."""
    adata = get_analyzed()
    if axis == "genes":
        return adata[:, np.r_[0:3, adata.n_vars - 1 : 20 : -1]]
    kept = np.flatnonzero(adata.obs["cluster"] != adata.obs["cluster"].cat.categories[-1])
    return adata[kept[:10:-1]]


@pytest.mark.parametrize("axis", ["cells", "genes"])
@pytest.mark.parametrize("name", DOWNSTREAM)
def test_subsetting_has_the_expected_outcome(name, axis):
    adata = get_subset_view(axis)
    if name in support.STALE_AFTER_SUBSETTING[axis]:
        with assert_unchanged(adata), pytest.raises(ValueError, match="stale"):
            run_call(name, adata)
        return
    result = get_outcome(name, adata)
    assert not isinstance(result, pd.DataFrame) or len(result)
    assert_same(result, get_outcome(name, get_subset_view(axis).copy()), **ROUNDING)


@pytest.mark.parametrize("name", list_functions_with("return_fig"))
def test_a_figure_renders(name):
    figure = run_call(name, prepare_input(name))
    figure.set_dpi(30)
    figure.canvas.draw()
    assert np.ptp(figure.canvas.buffer_rgba())
