"""Results saved in format 2 open, and serve as they did. Every later release must pass this with the same file."""

import gzip

import anndata as ad
import pytest
from contract.calls import get_outcome
from helpers import assert_same
from stored.make_file import FILE, GETTERS


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("stored") / "format_2.h5ad"
    path.write_bytes(gzip.decompress(FILE.with_name("format_2.h5ad.gz").read_bytes()))
    return ad.read_h5ad(path)


def test_it_holds_all_that_its_record_lists(saved):
    record = saved.uns["scanpy_sam"]
    assert record["format"] == 2
    assert len(record["outputs"]) > 50
    assert [(slot, key) for slot, key, *_ in record["outputs"] if key not in getattr(saved, slot)] == []


@pytest.mark.parametrize("name", GETTERS)
def test_a_getter_gives_what_it_gave(saved, name):
    expected, actual = saved.uns["expected"][name], GETTERS[name](saved.copy())
    assert_same(actual[expected.columns] if hasattr(expected, "columns") else actual, expected, rtol=1e-3, atol=1e-4)


def test_every_plot_draws(saved):
    for name in sorted(set(saved.uns["plots"]) - {"pl.explore"}):
        assert get_outcome(name, saved.copy()), name
