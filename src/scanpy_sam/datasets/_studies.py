"""The data of the two source studies, from their authors' repositories."""

from __future__ import annotations

from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from .._anndata import public_function
from ._download import RemoteFile, fetch_file

_GITHUB = "https://raw.githubusercontent.com"
_SAM = f"{_GITHUB}/atarashansky/self-assembling-manifold/cdb795449fccc277a8e0116983dcbccfd55d9a0c/example_data"
_WORKFLOW = f"{_GITHUB}/fperraudeau/singlecellworkflow/0cb44f44d7cfa8cd236a6980e9ca5e047f1c9927/data"
_OLFACTORY = f"{_GITHUB}/rufletch/p63-HBC-diff/86dea4ea81826481e6754cc4759c180ea5f7f0c7/ref"
FILES = {
    "2.5 weeks": RemoteFile(
        f"{_SAM}/schisto2.5_tpm.csv.gz", "1d4985dd67ec21ade5eab3d6cd9da31c14c00a04531752b78e7ac7f9e900ece3"
    ),
    "3.5 weeks": RemoteFile(
        f"{_SAM}/schisto3.5_tpm.csv.gz", "6af1ccabdf6cac28711db346ba8c0e4fbc982b8bb70bf3b7451fa307db1c1f58"
    ),
    "counts": RemoteFile(
        f"{_WORKFLOW}/oeCufflinkCountData_1000Var.txt",
        "26b73df9cfbade9e700ea68f2c2ffdac74a897febde6d9e659ec6c147665d48b",
    ),
    "metadata": RemoteFile(
        f"{_WORKFLOW}/oeMetadata.txt", "bad731bac8171f4c2c57532b8f2e27bb42d8970309061fce5226cfc38fcd7753"
    ),
    "clusters": RemoteFile(
        f"{_OLFACTORY}/oeHBCdiff_clusterLabels.txt", "9fb502587f5d014362490f28df37f9a53cce49faab1c9397b5022afa68229e88"
    ),
}
#: The genes of figure 2 in Tarashansky et al. (2019).
_SCHISTOSOME_SYMBOLS = {
    "Smp_005350": "cabp",
    "Smp_051920": "nanos-2",
    "Smp_041540": "eled",
    "Smp_142120": "astf",
    "Smp_087310": "bhlh",
}
#: The authors' names for their cluster numbers, in the order of differentiation.
_OLFACTORY_TYPES = {
    1: "HBC", 8: "HBC1", 5: "HBC2", 7: "iSUS", 4: "mSUS", 3: "GBC", 11: "MVC1", 15: "MVC2",
    2: "INP1", 14: "INP2", 10: "INP3", 9: "iOSN", 12: "mOSN",
}  # fmt: skip


def _build_adata(genes_by_cells: pd.DataFrame) -> AnnData:
    obs, var = (pd.DataFrame(index=names.astype(object)) for names in (genes_by_cells.columns, genes_by_cells.index))
    return AnnData(sp.csr_matrix(genes_by_cells.to_numpy(np.float32).T), obs=obs, var=var)


@public_function
def schistosome(*, cache_directory: str | Path | None = None) -> AnnData:
    """Download the *Schistosoma mansoni* stem cells of the SAM paper.

    Tarashansky et al. (2019), eLife 8:e48994; GEO GSE116920. The source has no cell labels.

    Parameters
    ----------
    cache_directory
        Where the files are kept. By default ``$SCANPY_SAM_CACHE``, else ``scanpy_sam`` in the user's cache directory.

    Returns
    -------
    TPM of 676 cells and 10,782 genes as a float32 CSR matrix, with

    ``obs['time_point']``
        ``'2.5 weeks'`` or ``'3.5 weeks'`` after infection.
    ``var['gene_symbols']``
        The paper's name for its five marker genes, such as ``'nanos-2'``; otherwise the gene's identifier.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.schistosome()  # doctest: +SKIP
    """
    time_points = {
        name: _build_adata(pd.read_csv(fetch_file(FILES[name], cache_directory), index_col=0))
        for name in ("2.5 weeks", "3.5 weeks")
    }
    adata = ad.concat(time_points, label="time_point")
    adata.var["gene_symbols"] = np.array([_SCHISTOSOME_SYMBOLS.get(name, name) for name in adata.var_names], object)
    return adata


@public_function
def olfactory(*, cache_directory: str | Path | None = None) -> AnnData:
    """Download the mouse olfactory epithelium cells of Fletcher et al.

    Fletcher et al. (2017), Cell Stem Cell 20:817; GEO GSE95601. The 1,000 most variable genes, as prepared by
    Perraudeau et al. (2017), F1000Research 6:1158.

    Parameters
    ----------
    cache_directory
        Where the files are kept. By default ``$SCANPY_SAM_CACHE``, else ``scanpy_sam`` in the user's cache directory.

    Returns
    -------
    Counts of 849 cells, before quality control, as a float32 CSR matrix, with

    ``obs['experiment']``, ``obs['batch']``
        The genotype and time point, and the sequencing run.
    ``obs['NREADS', 'RALIGN', …]``
        The aligner's and Picard's QC metrics.
    ``obs['cell_type']``
        The authors' cluster; missing for the cells that they excluded.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.olfactory()  # doctest: +SKIP
    """
    paths = {name: fetch_file(FILES[name], cache_directory) for name in ("counts", "metadata", "clusters")}
    adata = _build_adata(pd.read_table(paths["counts"], index_col=0))
    metadata = pd.read_table(paths["metadata"], index_col=0, dtype={"Experiment": "category", "Batch": "category"})
    adata.obs = metadata.rename(columns={"Experiment": "experiment", "Batch": "batch"}).reindex(adata.obs_names)
    clusters = pd.read_table(paths["clusters"], header=None, index_col=0)[1].map(_OLFACTORY_TYPES)
    adata.obs["cell_type"] = pd.Categorical(clusters.reindex(adata.obs_names), list(_OLFACTORY_TYPES.values()))
    return adata
