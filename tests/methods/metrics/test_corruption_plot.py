import matplotlib.pyplot as plt
import pandas as pd
import pytest

import scanpy_sam as sam

TABLE = pd.DataFrame(
    {
        "method": ["_a$"] * 4 + ["b"] * 2,
        "fraction": [1, 0, 0, 0.5, 0, 1],
        "replicate": [0, 0, 1, 0, 0, 0],
        "ARI": [0, 0.8, 1.0, 0.9, 0.5, 0.1],
        "NACC": [0.2, 0.2, 0.2, 0.2, None, None],
    }
)


def test_curves_are_means_and_the_legend_holds_their_areas():
    ari, nacc = sam.pl.corruption(TABLE, show=False)
    assert ari.lines[0].get_ydata().tolist() == pytest.approx([0.9, 0.9, 0])
    assert [text.get_text() for text in ari.get_legend().get_texts()] == [r" _a\$: 0.68", "b: 0.30"]
    assert len(nacc.get_legend().get_texts()) == 1


def test_user_axes():
    figure, ax = plt.subplots()
    assert sam.pl.corruption(TABLE, "ARI", ax=ax, return_fig=True) is figure
    with pytest.raises(ValueError, match="2 axes"):
        sam.pl.corruption(TABLE, ax=ax)


def test_bad_tables():
    with pytest.raises(ValueError, match="from 0 to 1"):
        sam.pl.corruption(TABLE.assign(fraction=50))
    with pytest.raises(ValueError, match="'ARI', 'NACC'"):
        sam.pl.corruption(TABLE, "ari")
