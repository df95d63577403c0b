import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import scanpy as sc

import scanpy_sam as sam

USE, RECIPE = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[3] / "docs/methods/qc.md").read_text("utf-8"), re.S
)

FEATURE_COUNTS = """\
# Program:featureCounts v2.0.6; Command:"featureCounts" "-a" "genes.gtf" "-o" "counts.txt"
Geneid\tChr\tStart\tEnd\tStrand\tLength\tbam/001.bam\tbam/002.bam\t/data/plate#2/010.bam
7157\t17;17\t100;300\t200;400\t-;-\t202\t5\t0\t7
672\tX\t50\t90\t+\t41\t0\t3\t11
"""
QC = "cell,NREADS,batch\n010,30,b\n999,0,b\n001,10,a\n002,20,a\n"


def test_featurecounts_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("counts.txt").write_text(FEATURE_COUNTS)
    Path("qc.csv").write_text(QC)
    names = {}
    exec(RECIPE, names)
    adata = names["adata"]
    np.testing.assert_array_equal(adata.X.toarray(), [[5, 0], [0, 3], [7, 11]])
    assert adata.obs["NREADS"].to_dict() == {"001": 10, "002": 20, "010": 30}
    assert adata.var["length"].to_dict() == {"7157": 202, "672": 41}


def test_opening_example(monkeypatch):
    monkeypatch.setattr(plt, "show", plt.close)
    adata = sam.datasets.batches(120, 100)
    exec(USE, {"adata": adata, "sc": sc, "sam": sam})
    assert adata.obsm["X_qc_pca"].shape[0] == 120 - len(adata.uns["qc_filter"]["dropped"])
