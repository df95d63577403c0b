"""Named gene sets, from a GMT file or a dictionary."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from ..._anndata.validation import format_first_values

_FORMAT_HINT = "Each line of a GMT file holds a name, a description and the genes, separated by tabs."
#: Enrichr writes a membership weight after each gene, as in ``CD79A,1.0``.
_WEIGHT_SUFFIX = re.compile(r",\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$")


def read_gene_sets(source: Any, var_names: Iterable[Any]) -> dict[str, list[str]]:
    """The genes of each set, without blanks, stray spaces and repeats."""
    if isinstance(source, str | os.PathLike):
        sets = _read_gmt(Path(source).expanduser(), var_names)
    elif isinstance(source, Mapping):
        sets = {str(name): _clean_gene_names(genes, name) for name, genes in source.items()}
    else:
        raise ValueError(f"gene_sets must be the path of a GMT file or {{name: genes}}; got a {type(source).__name__}.")
    if not sets:
        raise ValueError("gene_sets holds no gene sets.")
    return sets


def _clean_gene_names(genes: Any, name: Any) -> list[str]:
    if isinstance(genes, str) or not isinstance(genes, Iterable) or getattr(genes, "ndim", 1) != 1:
        raise ValueError(f"The gene set {name!r} must be a list of gene names; got a {type(genes).__name__}.")
    ordered = sorted(genes, key=str) if isinstance(genes, set | frozenset) else genes
    texts = (str(gene).strip().strip("\ufeff") for gene in ordered if not pd.isna(gene))
    return list(dict.fromkeys(filter(None, texts)))


def _remove_quotes(field: str) -> str:
    """A field without the quotes that spreadsheets add. A stray quote is text."""
    return field[1:-1].replace('""', '"') if field.startswith('"') and field.endswith('"') else field


def _is_description(text: str, name: str, genes: list[str]) -> bool:
    """Whether this is a likely description even if a gene is called so: a number, or the regulator of its targets."""
    in_name = re.search(rf"(?<![a-z0-9]){re.escape(text)}(?![a-z0-9])", name.casefold())
    return bool(in_name) or text == "na" or text.isdigit() or text in map(str.casefold, genes)


def _read_gmt(path: Path, var_names: Iterable[Any]) -> dict[str, list[str]]:
    if not path.is_file():
        raise ValueError(
            f"There is no file {str(path)!r}. Pass the path of a GMT file, or a dictionary such as the one that "
            "`gseapy.get_library(name)` downloads."
        )
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Unpack it, or save it again as UTF-8.") from None
    sets: dict[str, list[str]] = {}
    second_fields = set()
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.startswith("#"):
            continue
        name, *fields = map(_remove_quotes, line.split("\t"))
        name, genes = (
            name.strip().strip("\ufeff"),
            _clean_gene_names([_WEIGHT_SUFFIX.sub("", field) for field in fields[1:]], name),
        )
        if not name or not fields:
            raise ValueError(
                f"Line {number} of {path} is not a gene set: {format_first_values([line[:60]])}. {_FORMAT_HINT}"
            )
        if sets.setdefault(name, genes) != genes:
            raise ValueError(f"Line {number} of {path} gives other genes to the set {name!r}. Rename one of the two.")
        if not _is_description(second_field := _WEIGHT_SUFFIX.sub("", fields[0]).strip().casefold(), name, genes):
            second_fields.add(second_field)
    if 2 * len(gene_fields := second_fields & {str(gene).casefold() for gene in var_names}) > len(sets):
        raise ValueError(
            f"The second column of {path} holds genes, which would be lost: "
            f"{format_first_values(sorted(gene_fields), 3)}. {_FORMAT_HINT} Insert an empty column after the names."
        )
    return sets
