"""What every public function shares."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
from anndata import AnnData

from .arguments import normalize_argument, rename_aliases, serialize_seed
from .context import CURRENT_CALL, Call
from .lazy import load_annotations

F = TypeVar("F", bound=Callable[..., Any])

_PARAMETER_DOCS = {
    "ax": "The Matplotlib axes to draw on; by default, those of a new figure.",
    "show": "Whether to show the figure; by default ``scanpy.settings.autoshow``. If not, the axes are returned.",
    "return_fig": "Return the figure instead of showing it.",
    "rng": "The random seed, or a NumPy generator.",
    "device": "A PyTorch device, such as ``'cuda'``, for the passes over the matrix and the neighbour search. "
    "By default they run on the host without PyTorch. See :doc:`/gpu`.",
    "n_jobs": "The maximum number of threads; by default, the cores available to the job.",
    "copy": "Return a modified copy instead of modifying ``adata``.",
}
_PARAMETERS_SECTION = re.compile(r"^Parameters\n-+\n(?P<entries>.*?)(?=\n\n\w[\w ]*\n-+\n|\Z)", re.M | re.S)


def public_function(function: F) -> F:
    """Give ``function`` the shared parameters' documentation, and the shared handling of its arguments.

    That is: lazy annotations are loaded, Scanpy's accessors become keys, pandas objects are aligned, and the call is
    made known to :mod:`.context`.
    """
    signature = inspect.signature(function)
    name = function.__name__

    @wraps(function)
    def run_call(*args: Any, **options: Any) -> Any:
        objects = [value for value in (*args, *options.values()) if isinstance(value, AnnData)]
        for adata in objects:
            load_annotations(adata)
        if objects:
            rename_aliases(objects[0], options, signature.parameters)
        try:
            bound = signature.bind(*args, **options)
        except TypeError as error:
            raise TypeError(f"{name}() {error}") from None
        outer = CURRENT_CALL.get()
        # One public function that calls another passes on its own defaults, which the user did not choose.
        explicit = frozenset(bound.arguments).intersection(outer.explicit if outer else bound.arguments)
        for parameter, value in bound.arguments.items() if objects else ():
            owner = objects[-1] if parameter == "labels" else objects[0]  # `tl.project` reads them from the reference
            bound.arguments[parameter] = normalize_argument(owner, parameter, value)
        if "rng" in bound.arguments and bound.arguments["rng"] is None:
            bound.arguments["rng"] = np.random.SeedSequence().entropy  # drawn here, so that it is recorded
        defaults = {key: item.default for key, item in signature.parameters.items() if item.default is not item.empty}
        arguments = defaults | {key: value for key, value in bound.arguments.items() if key not in {"adata", "query"}}
        seed = serialize_seed(arguments["rng"]) if "rng" in arguments else ""
        token = CURRENT_CALL.set(Call(name, arguments, explicit, seed))
        try:
            return function(*bound.args, **bound.kwargs)
        finally:
            CURRENT_CALL.reset(token)

    run_call.__doc__ = _complete_docstring(function.__doc__ or "", signature)
    return cast("F", run_call)


def _complete_docstring(docstring: str, signature: inspect.Signature) -> str:
    """Add the shared parameters that a function takes, and does not document itself."""
    docstring = inspect.cleandoc(docstring)
    if not (section := _PARAMETERS_SECTION.search(docstring)):
        return docstring
    documented = {name for line in section["entries"].splitlines() for name in line.split(", ")}
    missing = [name for name in signature.parameters if name not in documented]
    entries = "".join(f"\n{name}\n    {_PARAMETER_DOCS[name]}" for name in missing if name in _PARAMETER_DOCS)
    return docstring[: section.end()] + entries + docstring[section.end() :]
