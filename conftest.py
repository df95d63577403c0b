"""Shared by the tests and by the examples in docstrings."""

from importlib.util import find_spec

import matplotlib
import pytest

matplotlib.use("Agg")
# The search for doctests imports every module, and these need the gpu extra.
collect_ignore_glob = [] if find_spec("torch") else ["src/*/accelerator*"]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")
