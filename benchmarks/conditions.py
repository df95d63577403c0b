"""Compare tl.differential_expression on kang_pbmc with R's limma-voom and edgeR, and time it beside PyDESeq2.

python benchmarks/conditions.py agreement | pydeseq2

Both need ../shared/data; `agreement` needs Rscript with edgeR.
"""

import argparse
import logging
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from _error_rates import read_dataset
from scipy.stats import false_discovery_control

import scanpy_sam as sam

DESIGN = {"condition_key": "condition", "sample_key": "donor", "reference": "ctrl"}
R_SCRIPT = """
suppressMessages(library(edgeR))
for (path in commandArgs(TRUE)) {
  table <- read.csv(path, check.names = FALSE); condition <- factor(table$condition)
  design <- model.matrix(~ condition + factor(table$donor))
  y <- DGEList(t(table[-(1:2)]))
  y <- calcNormFactors(y[filterByExpr(y, group = condition), , keep.lib.sizes = FALSE])
  voom <- topTable(eBayes(lmFit(voom(y, design), design)), 2, Inf, sort.by = "none")
  edger <- glmQLFTest(glmQLFit(estimateDisp(y, design), design), 2)$table
  write.csv(data.frame(voom_lfc = voom$logFC, voom_p = voom$P.Value, edger_lfc = edger$logFC, edger_p = edger$PValue,
                       row.names = rownames(y)), paste0(path, ".out"))
}
"""


def sum_libraries(adata, group):
    """The counts of each donor and condition with at least 10 cells of this type."""
    is_member = (adata.obs["label"] == group).to_numpy()
    rows = adata.obs[is_member].groupby(["donor", "condition"], observed=True).indices
    counts = adata.X[is_member]
    sums = {key: np.ravel(counts[cells].sum(axis=0)).astype(int) for key, cells in rows.items() if len(cells) >= 10}
    return pd.DataFrame(sums, index=adata.var_names).T.rename_axis(["donor", "condition"])


def compare_tables(table, reference, method):
    reference = reference.loc[table["names"]]
    pvals, fold_changes = reference[f"{method}_p"].to_numpy(), reference[f"{method}_lfc"].to_numpy()
    is_expected, is_found = false_discovery_control(pvals) < 0.05, table["pvals_adj"].to_numpy() < 0.05
    return {
        "r of fold changes": np.corrcoef(table["logfoldchanges"], fold_changes)[0, 1],
        "r of log p": np.corrcoef(np.log(table["pvals"]), np.log(pvals))[0, 1],
        "Jaccard at 5% FDR": (is_expected & is_found).sum() / (is_expected | is_found).sum(),
        "genes, ours / R's": is_found.sum() / is_expected.sum(),
        "largest error of log p": np.abs(np.log(table["pvals"] / pvals)).max(),
    }


def measure_agreement(adata):
    sam.tl.differential_expression(adata, "label", **DESIGN)
    sam.tl.differential_expression(adata, "label", **DESIGN, check_rare=False, key_added="exact")
    groups, rows = sam.get.differential_expression(adata)["group"].unique(), {}
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.csv") for index in range(len(groups))]
        for group, path in zip(groups, paths, strict=True):
            sum_libraries(adata, group).to_csv(path)
        Path(directory, "script.R").write_text(R_SCRIPT)
        subprocess.run(["Rscript", Path(directory, "script.R"), *paths], check=True)
        for group, path in zip(groups, paths, strict=True):
            reference = pd.read_csv(f"{path}.out", index_col=0)
            for key, method in ((None, "voom"), (None, "edger"), ("exact", "voom")):
                table = sam.get.differential_expression(adata, group, key=key)
                rows[f"{key or 'default'} against {method}", group] = compare_tables(table, reference, method)
    print(pd.DataFrame(rows).T.groupby(level=0).agg(["min", "median", "max"]).T.to_string(float_format="%.3g"))


def time_pydeseq2(adata, groups=("B", "CD14 Mono")):
    """CPU seconds. PyDESeq2 gets the summed counts of the genes that we test; our time includes summing them."""
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    for _ in range(2):
        start = time.process_time()
        sam.tl.differential_expression(adata, "label", **DESIGN, n_jobs=1)
        print(f"tl.differential_expression, all cell types: {time.process_time() - start:.2f} s", flush=True)
    print(f"{len(sam.get.differential_expression(adata)):,} tests")
    for group in groups:
        counts = sum_libraries(adata, group)[sam.get.differential_expression(adata, group)["names"]]
        metadata = counts.index.to_frame(index=False).astype(str).rename(index=str)
        start = time.process_time()
        options = {"design": "~ donor + condition", "n_cpus": 1, "quiet": True}
        model = DeseqDataSet(counts=counts.set_axis(metadata.index), metadata=metadata, **options)
        model.deseq2()
        DeseqStats(model, contrast=["condition", "stim", "ctrl"], n_cpus=1, quiet=True).summary()
        print(f"PyDESeq2, {group}, {counts.shape[1]:,} genes: {time.process_time() - start:.1f} s", flush=True)


if __name__ == "__main__":
    cases = {"agreement": measure_agreement, "pydeseq2": time_pydeseq2}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    logging.getLogger("scanpy_sam").setLevel(logging.ERROR)
    cases[parser.parse_args().case](read_dataset("kang_pbmc"))
