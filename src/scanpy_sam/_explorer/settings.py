"""The arguments with which SAM is run again."""

from __future__ import annotations

from inspect import signature
from typing import TYPE_CHECKING, Any

from .._anndata import Source, get_source
from .._methods.sam.solver import FLAVORS
from .._methods.sam.storage import IN_MASK, SamKeys, read_fit
from . import script
from .results import has_fit

if TYPE_CHECKING:
    from anndata import AnnData

#: umap-learn's new optimizer is several times as fast, but compiles for minutes on its first call.
_MIN_CELLS_FOR_NEW_OPTIMIZER = 20_000
_FLAVOR_OPTIONS = ("metric", "n_comps", "tol", "n_saturated", "max_iter", "scaling")


def get_fit_source(adata: AnnData, key: str | None) -> Source:
    """The matrix that SAM read, if it is still there."""
    source = get_source(adata, "obsm", SamKeys.from_key(key).embedding)
    return source if source and (source.layer is None or source.layer in adata.layers) else Source()


def get_declared_units(adata: AnnData, key: str | None, layer: str | None) -> str | None:
    """The ``units`` that SAM was given for ``layer``, where the values do not show them."""
    source = get_fit_source(adata, key)
    return source.units if source.layer == layer and source.units != source.looked_like else None


def get_stored_options(adata: AnnData, key: str | None) -> dict[str, Any]:
    """The options of the stored fit. Those that its flavour would choose anyway are left out."""
    params = dict(read_fit(adata, key)[1]["params"]) if has_fit(adata, key) else {}
    flavor = str(params.get("flavor", "adaptive"))
    options = {
        "n_neighbors": int(params.get("n_neighbors", 20)),
        "flavor": flavor,
        "layer": get_fit_source(adata, key).layer,
    }
    for name, present in (("dispersion_layer", adata.layers), ("batch_key", adata.obs)):
        options[name] = params[name] if name in params and params[name] in present else None
    defaults = vars(FLAVORS[flavor].adapt_to_size(adata.n_obs))
    return options | {
        name: params[name] for name in _FLAVOR_OPTIONS if name in params and params[name] != defaults[name]
    }


def format_sam_call(adata: AnnData, key: str | None, name: str, changes: dict[str, Any]) -> str:
    """The stored fit's call on the variable ``name``, with some options changed."""
    options, read, moments = get_stored_options(adata, key), get_fit_source(adata, key), SamKeys.from_key(key).moments
    if changes.get("flavor", options["flavor"]) != options["flavor"]:
        options.pop("tol", None)  # the flavours measure change in different units
    if changes.get("layer", read.layer) != read.layer:
        options["dispersion_layer"] = None
    elif read.units != read.looked_like:
        options["units"] = read.units
    if moments in adata.varm and not adata.varm[moments][:, IN_MASK].all():
        options["mask_var"] = script.Code(f"{name}.varm[{moments!r}][:, {IN_MASK}] > 0")
    options |= changes
    if options["flavor"] == "adaptive":
        del options["flavor"]
    return script.format_call("sam.tl.sam", name, **options, key_added=key)


def format_umap_call(name: str, n_cells: int, neighbors_key: str | None) -> str:
    """Scanpy's UMAP of the variable ``name``, by the fastest route that its release has for this many cells."""
    import scanpy as sc

    is_new = n_cells >= _MIN_CELLS_FOR_NEW_OPTIMIZER and "compatibility_layout" in signature(sc.tl.umap).parameters
    layout = False if is_new else None
    return script.format_call("sc.tl.umap", name, neighbors_key=neighbors_key, compatibility_layout=layout)
