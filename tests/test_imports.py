"""The direction of imports between the package's layers, and the absence of cycles."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

import scanpy_sam

ROOT = Path(scanpy_sam.__file__).parent
#: A module imports from its own layer's packages or from later layers.
LAYERS = [
    {"", "pp", "tl", "get", "pl", "metrics"},
    {"datasets", "_explorer", "_exports"},
    {"_methods"},
    {"_plotting"},
    {"_anndata"},
    {"_numerics"},
    {"_matrix"},
    {"_parallel", "_dispatch"},
]
DEPTH = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}
PATHS = {
    ".".join(("scanpy_sam", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def iter_imports(module):
    """Yield (module, name) for each import, including those in functions and under TYPE_CHECKING."""
    path = PATHS[module]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield (f"{parent}.{alias.name}", "") if f"{parent}.{alias.name}" in PATHS else (parent, alias.name)


def get_part(module, index):
    return [*module.split("."), "", "", ""][index]


def get_method(module):
    return get_part(module, 2) if get_part(module, 1) == "_methods" else None


def is_solver(module):
    return bool(get_method(module)) and get_part(module, 3) == "solver"


IMPORTS = [(module, target, name) for module in PATHS for target, name in iter_imports(module)]
INTERNAL = [(module, target) for module, target, _ in IMPORTS if target in PATHS]


def test_imports_point_down_the_layers():
    assert len(INTERNAL) > len(PATHS)
    assert [edge for edge in INTERNAL if DEPTH[get_part(edge[0], 1)] > DEPTH[get_part(edge[1], 1)]] == []


@pytest.mark.parametrize("get_node", [str, get_method], ids=["modules", "methods"])
def test_imports_have_no_cycle(get_node):
    sorter = graphlib.TopologicalSorter()
    for importer, target in (map(get_node, edge) for edge in INTERNAL):
        if importer and target and importer != target:
            sorter.add(importer, target)
    assert list(sorter.static_order())  # raises CycleError, which lists the cycle


def test_solvers_import_only_numerical_code():
    numerical = [
        (module, target)
        for module, target, _ in IMPORTS
        if is_solver(module) or DEPTH[get_part(module, 1)] >= DEPTH["_numerics"]
    ]
    assert [edge for edge in numerical if get_part(edge[1], 0) in {"anndata", "scanpy", "matplotlib"}] == []
    assert [
        (module, target)
        for module, target in numerical
        if target in PATHS and not is_solver(target) and DEPTH[get_part(target, 1)] < DEPTH["_numerics"]
    ] == []


def test_a_solver_is_imported_by_other_methods_only_through_its_package():
    assert [
        (module, target)
        for module, target in INTERNAL
        if is_solver(target) and get_method(module) not in {None, get_method(target)} and get_part(target, 4)
    ] == []


def test_no_private_name_is_imported():
    assert [entry for entry in IMPORTS if entry[1] in PATHS and entry[2].startswith("_")] == []


def test_public_namespaces_hold_only_re_exports():
    for namespace in LAYERS[0] - {""}:
        assert [path.name for path in (ROOT / namespace).glob("*.py")] == ["__init__.py"]
