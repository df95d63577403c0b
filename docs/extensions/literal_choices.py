"""Show the choices behind an annotation such as ``_anndata.Units``, whose name means nothing to a reader."""

import re
from functools import reduce
from typing import Literal, get_args, get_origin

import scanpy_sam


def format_alias(name, namespace):
    first, *attributes = name.split(".")
    alias = reduce(lambda owner, attribute: getattr(owner, attribute, None), attributes, namespace.get(first))
    if any(get_origin(part) is Literal for part in (alias, *get_args(alias))):
        return repr(alias).replace("typing.", "")
    return name


def expand_annotations(function):
    function.__annotations__ = {
        parameter: re.sub(r"[A-Za-z_][\w.]*", lambda name: format_alias(name[0], function.__globals__), annotation)
        for parameter, annotation in function.__annotations__.items()
    }


def setup(app):
    for module in (getattr(scanpy_sam, name) for name in scanpy_sam.__all__):
        for name in module.__all__:
            expand_annotations(getattr(module, name))
    return {"parallel_read_safe": True}
