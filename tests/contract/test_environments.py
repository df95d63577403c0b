"""Every public function in several threads and processes at once, and from an installation that cannot be written."""

import os
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest
import threadpoolctl
from contract.calls import AVAILABLE, get_expected, get_outcome, has_parameter, prepare_input
from helpers import assert_same
from matplotlib.figure import Figure
from numba.core.caching import UserWideCacheLocator
from numba.extending import is_jitted

import scanpy_sam as sam

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PACKAGE = Path(sam.__file__).parent
#: How many axes a plot takes, if not one.
N_AXES = {"pl.qc_association": 2, "pl.qc_pcs": 3, "pl.zero_inflation": 3}
#: A call that compiles quickly, and the module of its kernels.
QUICK, QUICK_KERNELS = "metrics.nacc", "network"
CHILD = """
import pickle, sys
import scanpy_sam as sam
from contract.calls import get_function, get_outcome, list_public_names
with open(sys.argv[1], "rb") as file:
    inputs = pickle.load(file)
for name in list_public_names():
    get_function(name)
with open(sys.argv[1], "wb") as file:
    pickle.dump((sam.__file__, {name: get_outcome(name, adata) for name, adata in inputs.items()}), file)
"""


def test_several_threads_at_once():
    """Plots on the caller's axes run side by side. Those that open a figure take turns, as pyplot requires."""
    pyplot = threading.Lock()

    def run_threaded_call(name, adata):
        if not name.startswith("pl."):
            return get_outcome(name, adata)
        if has_parameter(name, "ax") and name != "pl.volcano":  # its call draws a panel for each group
            return get_outcome(name, adata, ax=Figure().subplots(1, N_AXES.get(name, 1)))
        with pyplot:
            return get_outcome(name, adata)

    expected = {name: get_expected(name) for name in AVAILABLE}
    names = [name for name in AVAILABLE for _ in range(1 if name.startswith("pl.") else 2)]
    before = threadpoolctl.threadpool_info(), dict(matplotlib.rcParams)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run_threaded_call, names, [prepare_input(name) for name in names]))
    assert (threadpoolctl.threadpool_info(), dict(matplotlib.rcParams)) == before
    assert not plt.get_fignums()
    for name, result in zip(names, results, strict=True):
        assert_same(result, expected[name], path=name)


def list_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A copy of the package in which nothing can be cached, for new processes to import. It must stay as it is."""
    package = tmp_path / "site" / "scanpy_sam"
    shutil.copytree(PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions do not bind root, but nobody can make a directory where a file is.
    for directory in [package, *filter(Path.is_dir, package.rglob("*"))]:
        (directory / "__pycache__").touch()
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([str(package.parent), str(Path(__file__).parents[1])]), prepend=os.pathsep
    )
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setenv("MPLCONFIGDIR", matplotlib.get_cachedir())
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    before = list_modification_times(package)
    yield package
    assert list_modification_times(package) == before


def set_home(directory, monkeypatch):
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(directory))


def run_in_processes(package, *groups):
    """Each group of calls in a process of its own, all at once."""
    paths = [package.parents[1] / f"calls{i}" for i in range(len(groups))]
    for path, names in zip(paths, groups, strict=True):
        path.write_bytes(pickle.dumps({name: prepare_input(name) for name in names}))
    processes = [subprocess.Popen([sys.executable, "-c", CHILD, path], cwd=path.parent) for path in paths]
    assert [process.wait() for process in processes] == [0] * len(groups)
    for path, names in zip(paths, groups, strict=True):
        origin, results = pickle.loads(path.read_bytes())
        assert Path(origin).parent.samefile(package)
        for name in names:
            # A kernel that was just compiled may round otherwise than one from the cache.
            assert_same(results[name], get_expected(name), rtol=1e-3, atol=1e-4, path=name)


def copy_kernel_cache(package):
    """Put what this process has compiled in the user's cache for that installation, all but the quick kernels."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("scanpy_sam.")]
    directories = {}
    for kernel in (value for module in modules for value in vars(module).values() if is_jitted(value)):
        source = package / Path(kernel.py_func.__code__.co_filename).relative_to(PACKAGE)
        directories[kernel.stats.cache_path] = UserWideCacheLocator(kernel.py_func, str(source)).get_cache_path()
    for source_directory, target_directory in directories.items():
        shutil.copytree(
            source_directory, target_directory, ignore=shutil.ignore_patterns("*.pyc", f"{QUICK_KERNELS}.*")
        )


def test_several_processes_at_once_from_a_read_only_installation(installed, tmp_path, monkeypatch):
    """Compiling everything takes minutes, so the user's cache starts nearly full. Both processes add the rest."""
    for name in AVAILABLE:
        get_expected(name)
    set_home(tmp_path / "home", monkeypatch)
    copy_kernel_cache(installed)
    others = [name for name in AVAILABLE if name != QUICK]
    run_in_processes(installed, [QUICK, *others[::2]], [QUICK, *others[1::2]])
    assert list((tmp_path / "home").rglob(f"{QUICK_KERNELS}.*.nbi"))


def test_a_read_only_installation_with_nowhere_to_keep_compiled_code(installed, tmp_path, monkeypatch):
    """Every function loads, which is when a cache is chosen; after that all kernels are alike, so one call runs."""
    get_expected(QUICK)
    set_home(installed / "__pycache__", monkeypatch)
    run_in_processes(installed, [QUICK])
    assert not list(tmp_path.rglob("*.nbi"))
