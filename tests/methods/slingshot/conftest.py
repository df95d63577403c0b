import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import read_reference

import scanpy_sam as sam


def _create_adata(values, labels, **obs):
    table = pd.DataFrame({"cluster": labels, **obs}).rename(index=str)
    return ad.AnnData(obs=table, obsm={"X_pca": np.array(values)})


def _read_simulation(name):
    path = f"slingshot/{name}/input.csv" + ("" if name == "small" else ".gz")
    table = read_reference(path)
    return _create_adata(table.filter(like="dim"), table["cluster"], true_time=table["true_time"])


@pytest.fixture
def cells():
    """Make an AnnData from coordinates and labels."""
    return _create_adata


@pytest.fixture
def simulated():
    """Load one of the inputs that R was given."""
    return _read_simulation


@pytest.fixture
def fork():
    """300 cells in two dimensions, on the lineages 1>2>5>6>7 and 1>2>3>4."""
    return _read_simulation("bifurcation")


@pytest.fixture
def fitted(fork):
    return sam.tl.slingshot(fork, "cluster", start=1, copy=True)
