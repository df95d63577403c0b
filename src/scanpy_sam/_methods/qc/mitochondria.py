"""Finding the genes of the mitochondrial genome from ``var``."""

from __future__ import annotations

import re

import numpy as np
import pandas as pd

_ENSEMBL_HUMAN = [198888, 198763, 198804, 198712, 228253, 198899, 198938, 198840, 212907, 198886, 198786, 198695]
_ENSEMBL_HUMAN += [198727, 211459, 210082]
_ENSEMBL_MOUSE = [64341, 64345, 64351, 64354, 64356, 64357, 64358, 64360, 65947, 64363, 64367, 64368, 64370, 64337]
_ENSEMBL_MOUSE += [64339]
_PROTEINS = r"nd[1-6]|nd4l|cox?[1-3]|atp[68]|cytb"
_NAME_PATTERN = "|".join(
    [
        r"(.*[_|])?mt[-:.].+",  # MT-ND1, mt-Nd1, mt:ND1 (fly), MT.ND1 (R), GRCh38_MT-ND1 (two genomes)
        rf"mt_?({_PROTEINS}|cyb|rnr[12])",
        r"nduo-[1-6]|ndfl-4|ctc-[1-3]|ctb-1|atp-6|mtce\.\d+",  # C. elegans
        r"atmg\d{5}",  # Arabidopsis
        r"q0\d{3}",  # yeast
        rf"ensg0*({'|'.join(map(str, _ENSEMBL_HUMAN))})(\.\d+)?",
        rf"ensmusg0*({'|'.join(map(str, _ENSEMBL_MOUSE))})(\.\d+)?",
    ]
)
_FLAG_COLUMN = re.compile(r"(is_)?(mt|mito|mitochondrial)", re.IGNORECASE)
_NAME_COLUMN = re.compile(r".*(symbol|name|ids?\b|ensembl).*|genes?|features?", re.IGNORECASE)
_CHROMOSOME_COLUMN = re.compile(r"chr(om(osome)?)?(_name)?|seqnames?", re.IGNORECASE)


def _match_names(names: pd.Index | pd.Series, pattern: str) -> np.ndarray:
    matcher = re.compile(pattern, re.IGNORECASE).fullmatch
    return np.array([matcher(str(name).strip()) is not None for name in names.tolist()], bool)


def find_mitochondrial_genes(var: pd.DataFrame) -> np.ndarray:
    """Return the mask of mitochondrial genes, from the first that marks any: a flag, a chromosome, or a name."""
    for key, column in var.items():
        if _FLAG_COLUMN.fullmatch(str(key)) and pd.api.types.is_bool_dtype(column) and column.any():
            return column.to_numpy(bool, na_value=False)
    for key, column in var.items():
        if (
            _CHROMOSOME_COLUMN.fullmatch(str(key))
            and (mask := _match_names(column, r"(chr)?(mt?|mtdna|mito\w*)")).any()
        ):
            return mask
    name_columns = [column for key, column in var.items() if _NAME_COLUMN.fullmatch(str(key))]
    for names in [*name_columns, var.index]:
        if (mask := _match_names(names, _NAME_PATTERN)).any():
            return mask
        # NCBI's names have no prefix. COX1 and COX2 alone may be aliases of nuclear genes.
        if (mask := _match_names(names, _PROTEINS)).sum() > 3:
            return mask
    return np.zeros(len(var), bool)
