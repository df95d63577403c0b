import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import FORMATS, assert_same, load_shared_data, simulate_cell_types, write_and_read

import scanpy_sam as sam
from scanpy_sam._methods.gsea.gene_sets import read_gene_sets

SETS = {
    "other": [f"Gene{i}" for i in range(100, 600, 15)],
    "T/NK $markers$": [f" GENE{i}" for i in range(25)] + ["Unknown1", "", None, "gene0"],
    "tiny": ["Gene1", "Unknown2"],
}


@pytest.fixture(scope="module")
def fitted():
    adata = simulate_cell_types()
    sam.tl.sam(adata)
    return adata


@pytest.fixture(scope="module")
def tested(fitted):
    return sam.tl.gsea(fitted, SETS, n_permutations=200, copy=True)


def test_planted_set_is_found_and_the_rest_reported(fitted, caplog):
    record = sam.tl.gsea(fitted, SETS, n_permutations=200, copy=True).uns["gsea"]
    best, unrelated = (row for _, row in record["results"].iterrows())
    assert (best["names"], best["n_genes"], best["n_unmatched"]) == ("T/NK $markers$", 25, 1)
    assert best["pvals"] == 1 / 201
    assert best["pvals_adj"] < 0.01 < 0.25 < unrelated["pvals_adj"]
    assert set(best["leading_edge"].split(";")) == {f"Gene{i}" for i in range(25)}
    assert (list(record["unmatched"]), list(record["skipped"])) == (["Unknown1", "Unknown2"], ["tiny"])
    assert "'Unknown1', 'Unknown2'" in caplog.text
    assert "'tiny'" in caplog.text


def test_score_is_the_peak_of_the_running_sum(tested):
    table = sam.get.gene_weights(tested).query("scores > 0")
    hit = table["names"].isin(SETS["other"]).to_numpy()
    running = np.cumsum(table["scores"] * hit) / table["scores"][hit].sum() - np.cumsum(~hit) / (~hit).sum()
    assert tested.uns["gsea"]["results"]["es"][1] == pytest.approx(running[running.abs().idxmax()], abs=1e-5)
    np.testing.assert_allclose(sam.pl.gsea(tested, "other", show=False).lines[0].get_ydata(), running, atol=1e-5)


def test_random_and_low_weight_sets_are_not_significant(fitted):
    rng = np.random.default_rng(0)
    sets = {f"set{i}": rng.choice(fitted.var_names, 30, replace=False) for i in range(100)}
    sets["light"] = sam.get.gene_weights(fitted)["names"][-60:]
    table = sam.tl.gsea(fitted, sets, n_permutations=200, copy=True).uns["gsea"]["results"].set_index("names")
    assert (table["pvals"] < 0.05).mean() < 0.12
    assert table.loc["light", ["scores", "pvals", "pvals_adj"]].tolist() == [0, 1, 1]


@pytest.mark.filterwarnings("ignore")
def test_plain_gsea_agrees_with_gseapy(fitted):
    gseapy, rng = pytest.importorskip("gseapy"), np.random.default_rng(0)
    weights = sam.get.gene_weights(fitted).query("scores > 0").set_index("names")["scores"].rename(str.upper)
    probabilities = np.linspace(1.5, 0.5, len(weights)) / len(weights)
    sets = {f"set{i}": list(rng.choice(weights.index, 20 + 3 * i, replace=False, p=probabilities)) for i in range(20)}
    tested = sam.tl.gsea(fitted, sets, n_permutations=10_000, match_expression=False, copy=True)
    actual = tested.uns["gsea"]["results"].set_index("names")
    expected = (
        gseapy.prerank(weights, sets, permutation_num=2000, no_plot=True).res2d.set_index("Term").loc[actual.index]
    )
    for column, reference, tolerance in [("es", "ES", 1e-4), ("scores", "NES", 0.06), ("pvals", "NOM p-val", 0.06)]:
        np.testing.assert_allclose(actual[column], expected[reference].astype(float), atol=tolerance)
    # A rate is a number of false sets over a rank, and chance swaps the ranks of close scores.
    n_false = [
        table[rate].astype(float) * table[score].astype(float).rank(ascending=False)
        for table, rate, score in ((actual, "pvals_adj", "scores"), (expected, "FDR q-val", "NES"))
    ]
    np.testing.assert_allclose(*n_false, rtol=0.1, atol=0.2)


def test_good_expression_alone_is_no_enrichment():
    rng = np.random.default_rng(0)
    means, types = rng.lognormal(-1.5, 1.5, 2000), np.arange(200) % 4
    effects = rng.normal(0, np.where(np.arange(2000) < 40, 1.5, 0.4), (4, 2000))
    adata = AnnData(rng.poisson(means * np.exp(effects[types])).astype(np.float32))
    sam.tl.sam(adata)
    expressed = adata.var_names[40:][means[40:] > np.quantile(means, 0.7)]
    sets = {f"set{i}": rng.choice(expressed, 40, replace=False) for i in range(60)} | {"planted": adata.var_names[:40]}
    matched, plain = (
        sam.tl.gsea(adata, sets, n_permutations=300, copy=True, **options).uns["gsea"]["results"]
        for options in ({}, {"match_expression": False})
    )
    assert matched.query("pvals_adj < 0.05")["names"].tolist() == ["planted"]
    assert (matched["pvals"] < 0.05).mean() < 0.15 < 0.5 < (plain["pvals"] < 0.05).mean()


def test_a_file_gives_what_the_dictionary_does(fitted, tested, tmp_path):
    lines = ["\t".join([name, "", *filter(None, genes), "", ""]) for name, genes in SETS.items()]
    (path := tmp_path / "sets.gmt").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig", newline="")
    assert_same(sam.tl.gsea(fitted, path, n_permutations=200, n_jobs=1, copy=True), tested)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b,Gene1,Gene2", "separated by tabs"),
        (b"a\t\tGene1\na\t\tGene2", "Line 2 .* other genes"),
        ("a\t\tGene1".encode("utf-16"), "UTF-8"),
        (b"a\tGENE1\tGene3\nb\tGene2\tGene3", "second column .* holds genes"),
        (b"\n", "no gene sets"),
    ],
)
def test_bad_files(tmp_path, content, message):
    (path := tmp_path / "sets.gmt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_gene_sets(path, ["Gene1", "Gene2"])


def test_quotes_in_a_file(tmp_path):
    (path := tmp_path / "sets.gmt").write_text(
        '"a, ""b"""\tna\t"Gene1"\nc\t"5 prime\tGene1\tGene2\nGene1\tGene1\tGene2'
    )
    expected = {'a, "b"': ["Gene1"], "c": ["Gene1", "Gene2"], "Gene1": ["Gene2"]}
    assert read_gene_sets(path, ["Gene1", "Gene2", "na"]) == expected


@pytest.mark.parametrize("start", ["MYC_TARGETS_V1\tMyc", "targets\tGene1", "a\t12"])
def test_a_description_may_be_a_gene_s_name(tmp_path, start):
    (path := tmp_path / "sets.gmt").write_text(f"{start}\tGene1\tGene2")
    assert list(read_gene_sets(path, ["Gene1", "Gene2", "MYC", "12"]).values()) == [["Gene1", "Gene2"]]


def test_bad_input(fitted):
    for adata, sets, message in [
        (simulate_cell_types(), SETS, "sam.tl.sam"),
        (fitted, "KEGG_2016", "no file"),
        (fitted, ["Gene1"], "GMT file or"),
        (fitted, {"a": "Gene1"}, "list of gene names"),
        (fitted, {"a": pd.DataFrame({"Gene1": ["Gene2"]})}, "list of gene names"),
        (fitted, {"a": ["ENSG1"]}, "same kind of names"),
        (fitted, {"a": ["Gene1"]}, "min_size"),
    ]:
        with pytest.raises(ValueError, match=message):
            sam.tl.gsea(adata, sets)
    assert "gsea" not in fitted.uns


@pytest.mark.parametrize("file_format", FORMATS)
def test_plots_after_saving_and_subsetting(tested, tmp_path, file_format):
    loaded = write_and_read(tested, tmp_path, file_format)
    assert_same(loaded.uns["gsea"], tested.uns["gsea"])
    ax = sam.pl.gsea(loaded[:50, :50], show=False)
    ax.figure.canvas.draw()
    assert [bar.get_width() for bar in ax.patches] == tested.uns["gsea"]["results"]["scores"].tolist()
    assert ax.get_yticklabels()[0].get_text() == r"T/NK \$markers\$"
    assert len(sam.pl.gsea(loaded[:50, :50], "T/NK $markers$", show=False).collections[0].get_segments()) == 25
    assert isinstance(loaded.uns["gsea"]["results"], pd.DataFrame)


@pytest.mark.parametrize("flat", [True, False])
def test_markers_are_found_when_they_are_also_the_best_expressed_genes(flat):
    rng = np.random.default_rng(0)
    rates = np.tile(0.5 if flat else rng.gamma(0.5, 1, 1000), (6, 1000 if flat else 1))
    n_markers = 300 if flat else 150
    rates[np.arange(n_markers) // 50, np.arange(n_markers)] = 4 if flat else 30
    adata = sam.tl.sam(AnnData(rng.poisson(rates[np.arange(300) % 6])), copy=True)
    sets = {f"set{i}": rng.choice(adata.var_names, 30, replace=False) for i in range(20)}
    sam.tl.gsea(adata, sets | {"markers": adata.var_names[:50], "others": adata.var_names[-50:]})
    fdr = adata.uns["gsea"]["results"].set_index("names")["pvals_adj"]
    assert fdr.index[0] == "markers"
    assert fdr["markers"] < 0.05 < 0.5 < fdr["others"]


def test_well_detected_genes_of_real_cells_are_no_enrichment():
    adata, rng = sam.tl.sam(load_shared_data("pbmc_facs"), copy=True), np.random.default_rng(0)
    detected = np.ravel((adata.X > 0).sum(axis=0))
    sets = {f"set{i}": rng.choice(adata.n_vars, 100, replace=False, p=detected / detected.sum()) for i in range(100)}
    sam.tl.gsea(adata, {name: adata.var_names[genes] for name, genes in sets.items()}, n_permutations=200)
    assert (adata.uns["gsea"]["results"]["pvals"] < 0.05).mean() < 0.1


def test_enrichr_weights_are_removed(tmp_path):
    (path := tmp_path / "sets.gmt").write_text("a\t\tGENE1,1.0\tGene2,0.5\tA,B\t\n")
    assert read_gene_sets(path, ["Gene1"]) == {"a": ["GENE1", "Gene2", "A,B"]}
