"""Where gene trends and their tests are kept, and how later steps read them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._anndata.outputs import Outputs, get_required_result
from ..._anndata.provenance import Source, get_source
from ..slingshot import storage as slingshot
from .solver.curves import Cells, Curves

if TYPE_CHECKING:
    from anndata import AnnData

#: The fit and its tests share one step, so that a new fit removes the tests of the old one.
STEP = "gam"
KEY = "gam"
CLUSTER_KEY = "trend_cluster"
CALL = "sam.tl.fit_gam(adata)"

#: What follows the key and an underscore, in each slot.
FIT_KEY_SUFFIXES = {
    "obsm": ("cells",),
    "var": ("status", "mean", "dispersion", "smoothing", "edf"),
    "varm": ("coefficients", "covariance"),
}
#: The columns that a test's array holds for each group. ``comparison`` indexes the test's ``comparisons``.
TEST_COLUMNS = ("scores", "logfoldchanges", "pvals_adj", "statistic", "df", "comparison")

NOTE = (
    "If pseudotime was inferred from these same data, the p-values are too small: "
    "treat them as exploratory, and use them to rank genes."
)


@dataclass(frozen=True)
class Fit:
    """A stored fit, for the cells and genes that ``adata`` has now."""

    adata: AnnData
    key: str
    record: dict[str, Any]

    @property
    def family(self) -> Any:
        """``"nb"`` or ``"gaussian"``."""
        return str(self.record["params"]["family"])

    @property
    def source(self) -> Source:
        """The matrix that was fitted."""
        return get_source(self.adata, "varm", f"{self.key}_coefficients") or Source()

    @property
    def lineages(self) -> list[str]:
        """The lineages' names."""
        return list(map(str, self.record["lineages"]))

    @property
    def conditions(self) -> list[str]:
        """The conditions' names; empty if the fit has none."""
        return list(map(str, self.record.get("conditions", ())))

    @property
    def curves(self) -> Curves:
        """The curves that each gene has."""
        return Curves(**{name: np.asarray(value) for name, value in self.record["curves"].items()})

    @property
    def cells(self) -> Cells:
        """Each cell's curve, pseudotime, size factor and covariates."""
        table = np.asarray(self.get_array("obsm", "cells"), np.float64)
        return Cells(np.nan_to_num(table[:, 0], nan=-1).astype(np.int64), table[:, 1], table[:, 2], table[:, 3:])

    @property
    def subjects(self) -> np.ndarray | None:
        """Each cell's code in ``sample_key``; ``None`` if cells are the replicates."""
        if "sample_key" not in self.record["params"]:
            return None
        return np.nan_to_num(self.get_array("obsm", "samples")[:, 0], nan=-1).astype(np.int64)

    @property
    def mean_size_factor(self) -> float:
        """The mean over the cells of the fit."""
        cells = self.cells
        return float(cells.size[cells.curve >= 0].mean()) if (cells.curve >= 0).any() else 1.0

    @property
    def tests(self) -> dict[str, Any]:
        """The record of each test, by its key in ``varm``."""
        return dict(self.record.get("tests", {}))

    def get_array(self, slot: str, name: str) -> np.ndarray:
        """One of :data:`FIT_KEY_SUFFIXES`."""
        return np.asarray(get_required_result(self.adata, slot, f"{self.key}_{name}", CALL))

    def get_latest_column(self, name: str) -> np.ndarray | None:
        """One of :data:`TEST_COLUMNS` for the group ``"all"`` of the latest test, if there is one."""
        if self.record.get("latest") not in self.adata.varm:
            return None
        return np.asarray(self.adata.varm[self.record["latest"]])[:, TEST_COLUMNS.index(name)]

    def get_values(self, genes: np.ndarray) -> np.ndarray:
        """Genes × curves × knots: the trends at the knots."""
        return self.get_array("varm", "coefficients")[genes].reshape(len(genes), len(self.curves), -1)

    def get_covariance(self, genes: np.ndarray) -> np.ndarray:
        """Genes × curves × knots × knots."""
        n_knots = len(self.curves.knots)
        index = np.zeros((n_knots, n_knots), np.int64)
        index[np.triu_indices(n_knots)] = np.arange(n_knots * (n_knots + 1) // 2)
        packed = self.get_array("varm", "covariance")[genes].reshape(len(genes), len(self.curves), -1)
        return packed[..., np.maximum(index, index.T)].astype(np.float64)

    def get_curve_name(self, curve: int) -> str:
        """The lineage, and the condition if there are any."""
        curves = self.curves
        name = self.lineages[curves.lineage[curve]]
        return f"{name} ({self.conditions[curves.condition[curve]]})" if self.conditions else name

    def require_same_pseudotime(self) -> None:
        """Raise ``ValueError`` if the pseudotime columns or the lineages have changed since the fit."""
        cells, curves, obs = self.cells, self.curves, self.adata.obs
        for curve, lineage in enumerate(curves.lineage):
            column, curve_mask = self.record["pseudotime"][lineage], cells.curve == curve
            if column not in obs:
                if slingshot.is_removed_pseudotime(self.adata, column):
                    raise create_stale_error("Slingshot has been run again")
            elif not np.allclose(
                obs[column].to_numpy()[curve_mask].astype(np.float64), cells.time[curve_mask], rtol=1e-6, atol=0
            ):
                raise create_stale_error(f"adata.obs[{column!r}] has changed")

    def copy_to_outputs(self, out: Outputs) -> None:
        """Keep the fit and its tests through a write of the same step. With ``copy=True`` nothing may be shared."""
        for slot, names in FIT_KEY_SUFFIXES.items():
            for name in names:
                getattr(out, slot)[f"{self.key}_{name}"] = get_required_result(
                    self.adata, slot, f"{self.key}_{name}", CALL
                ).copy()
        if self.subjects is not None:
            out.obsm[f"{self.key}_samples"] = self.get_array("obsm", "samples").copy()
        out.varm |= {key: self.adata.varm[key].copy() for key in self.tests if key in self.adata.varm}


def create_outputs(adata: AnnData, key: str | None, *, copy: bool) -> Outputs:
    """Where a call stages what belongs to the fit under ``key``."""
    return Outputs(adata, STEP, None if key == KEY else key, copy=copy)


def read_fit(adata: AnnData, key: str = KEY) -> Fit:
    """The fit under ``key``."""
    record = get_required_result(adata, "uns", key, CALL)
    if not hasattr(record, "keys") or "curves" not in record or "pseudotime" not in record:
        raise ValueError(f"adata.uns[{key!r}] holds no gene trends. Run `{CALL}` first.")
    return Fit(adata, key, dict(record))


def create_stale_error(reason: str) -> ValueError:
    """The error for a fit that no longer matches ``adata``."""
    return ValueError(f"The stored gene trends are stale: {reason} since they were fitted. Run `{CALL}` again.")


def pack_covariance(covariance: np.ndarray) -> np.ndarray:
    """The upper triangles of genes × curves × knots × knots, as one row for each gene."""
    rows, columns = np.triu_indices(covariance.shape[-1])
    return covariance[..., rows, columns].reshape(len(covariance), -1)


def expand_to_all_genes(values: np.ndarray, genes: np.ndarray, n_genes: int) -> np.ndarray:
    """Rows for some genes, among NaN for the rest."""
    out = np.full((n_genes, *values.shape[1:]), np.nan, values.dtype)
    out[genes] = values
    return out
