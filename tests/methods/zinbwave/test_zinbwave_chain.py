import numpy as np
from scipy import stats
from sklearn.metrics import adjusted_rand_score

import scanpy_sam as sam


def add_dropouts(adata):
    adata.X = adata.X.toarray() * (np.random.default_rng(0).random(adata.shape) > 0.3)
    return adata


def test_factors_feed_rsec_and_weights_feed_markers():
    adata = add_dropouts(sam.datasets.batches(150, 300, unwanted=0))
    sam.tl.zinbwave(adata, 2, batch_key="batch", weights=True)
    sam.tl.rsec(adata, use_rep="X_zinbwave")
    assert adjusted_rand_score(adata.obs["bio"], adata.obs["rsec"].cat.codes) > 0.8

    def find_markers(**options):
        sam.tl.markers(adata, "bio", **options)
        table = sam.get.markers(adata)
        return adata.var["true_de"][table.loc[table["pvals_adj"] < 0.05, "names"].unique()]

    limma, weighted = find_markers(check_rare=False), find_markers(weights_layer="zinbwave_weights")
    assert weighted.sum() > 1.5 * limma.sum()
    assert weighted.sum() > find_markers().sum()
    assert weighted.mean() > 0.8


def test_factors_feed_slingshot():
    rng = np.random.default_rng(0)
    adata = sam.datasets.batches(150, 200, unwanted=0)
    time = rng.random(150)
    arc = np.c_[np.cos(2 * time), np.sin(2 * time)]
    adata.X = rng.poisson(np.exp(3 + arc @ rng.normal(0, 1, (2, 200)))) * (rng.random(adata.shape) > 0.3)
    adata.obs["stage"] = (3 * time).astype(int)
    sam.tl.zinbwave(adata, 2)
    sam.tl.slingshot(adata, "stage", use_rep="X_zinbwave", start=0)
    assert stats.spearmanr(adata.obs["slingshot_pseudotime"], time).statistic > 0.97
