"""Applying any one of scone's procedures."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from .... import _anndata
from ...._anndata import Outputs, get_required_result, get_source, public_function
from ...._matrix import compress_if_sparse
from ...._parallel import limit_threads
from ...normalization.api.inputs import MAX_CONFOUNDING, build_log_layer_source, read_groups, require_dense
from .. import storage
from ..solver.procedures import Experiment, Procedure, apply_procedure
from . import inputs

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def scone_apply(
    adata: AnnData,
    procedure: str,
    *,
    key: str = storage.SCONE,
    function: Callable[[np.ndarray], Any] | None = None,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Apply one procedure with the annotations and control genes of :func:`scone`, without scoring again.

    It is fitted on the cells and genes that ``adata`` has now.

    Parameters
    ----------
    adata
        After :func:`scone`.
    procedure
        A name such as ``"tmm,qc_k=2,no_bio,batch"``. It need not have been in the grid.
    key
        The ``key_added`` of :func:`scone`.
    function
        The procedure's scaling, if it was your own function; functions are not stored.
    key_added
        Write ``layers[key_added]``, and leave the top-ranked procedure in its layer.

    Returns
    -------
    ``None``, or the copy, with

    ``layers['scone']``, ``uns['scone']['procedure']``
        The procedure's natural logarithms, and its name.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.batches(120, 200)
    >>> sam.pp.scone(adata, batch_key="batch", scalings="total")
    >>> sam.pp.scone_apply(adata, "tmm,no_uv,no_bio,batch", key_added="other")
    >>> adata.layers["other"].shape
    (120, 200)
    """
    target = key if key_added is None else key_added
    out = Outputs(adata, f"scone_apply {key}", target, copy=copy)
    record = get_required_result(adata, "uns", key, "sam.pp.scone(adata)")
    parsed, params = Procedure.from_name(procedure), record["params"]
    scaler = inputs.get_stored_scaler(adata, params, parsed.scaling, function)
    for is_required, name in (
        (parsed.bio, "bio_key"),
        (parsed.batch != "no_batch", "batch_key"),
        (parsed.factors == "qc", "qc_keys"),
    ):
        if is_required and name not in params:
            raise ValueError(f"{parsed.name!r} needs {name}. Run `sam.pp.scone` with it, or use `sam.pp.adjust`.")
    groups = read_groups(adata, params.get("bio_key"), params.get("batch_key"))
    qc_pcs = inputs.read_qc_components(adata, list(params["qc_keys"]) if parsed.factors == "qc" else None)[1]
    controls = np.flatnonzero(
        adata.var.get(storage.get_control_key(key), pd.Series(dtype=object)).isin([storage.FITTING])
    )
    if parsed.factors == "ruv" and not len(controls):
        raise ValueError(f"{parsed.name!r} needs control genes. Run `sam.pp.scone` with negative_controls=...")
    if parsed.adjusts:
        require_dense(adata, "The adjusted layer")
    with limit_threads(n_jobs):
        expression = _anndata.read_expression(adata, need="linear", inherit=get_source(adata, "uns", key))
        out.sources["layers", target] = build_log_layer_source(expression, target)
        experiment = Experiment(
            compress_if_sparse(expression.matrix, expression.scan.n_nonzero), groups, qc_pcs, controls
        )
        out.layers[target] = apply_procedure(experiment, parsed, scaler, sparse=expression.matrix.is_sparse)
    if parsed.batch != "no_batch" and not parsed.bio and groups.compute_confounding() > MAX_CONFOUNDING:
        _anndata.warn_user(
            f"The batches largely coincide with the biological groups, so {parsed.name!r} erases the biology."
        )
    if target == key:
        out.uns[key] = {**record, "procedure": parsed.name}
    return out.write(expression.source)
