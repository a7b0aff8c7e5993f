"""The packages import each other in one direction only."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import widrow

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "src/widrow"
LAYERS = ["cli", "demos", "jobs", "plots", "io", "tasks", "networks", "filters", "basis", "kernels"]


def iter_imported_names(source, package):
    """Yield the dotted names that `source`, a module in `package`, imports or accesses as attributes of `widrow`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                absolute_module = resolve_name("." * level + (module or ""), package)
                yield from (f"{absolute_module}.{alias.name}" for alias in names)
            case ast.Attribute(value=ast.Name(id="widrow"), attr=name):
                yield f"widrow.{name}"


def find_imported_layers(source, package):
    """Return the layers that `source` imports. A public name is attributed to the layer that defines it."""
    layer_by_public_name = {
        name.split(".")[-1]: name.split(".")[1]
        for name in iter_imported_names(read_source(PACKAGE_DIRECTORY / "__init__.pyi"), "widrow")
    }
    top_level_names = [
        name.split(".")[1] for name in iter_imported_names(source, package) if name.startswith("widrow.")
    ]
    return {layer_by_public_name.get(name, name) for name in top_level_names} & set(LAYERS)


def read_source(path):
    return path.read_text(encoding="utf-8")


def test_every_subpackage_is_listed_in_layers():
    assert {path.parent.name for path in PACKAGE_DIRECTORY.glob("*/*.py")} <= set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_does_not_import_higher_layers(layer):
    higher_layers = set(LAYERS[: LAYERS.index(layer)])
    for path in (PACKAGE_DIRECTORY / layer).rglob("*.py"):
        package = ".".join(path.parent.relative_to(PACKAGE_DIRECTORY.parent).parts)
        assert not find_imported_layers(read_source(path), package) & higher_layers, path


def test_shared_top_level_modules_import_no_layer():
    for path in PACKAGE_DIRECTORY.glob("[!_]*.py"):
        assert not find_imported_layers(read_source(path), "widrow"), path


@pytest.mark.parametrize(
    "source",
    [
        "import widrow.io.formats as formats",
        "from widrow.io.formats import read",
        "from widrow import io",
        "from widrow import read",
        "from ...io import formats",
        "from ... import io",
        "import widrow\nwidrow.read",
        "def late():\n    import widrow.io",
    ],
)
def test_find_imported_layers_detects_every_import_syntax(source):
    assert find_imported_layers(source, "widrow.tasks.cancellation") == {"io"}


def test_every_public_name_loads_with_a_docstring():
    assert [name for name in widrow.__all__ if not getattr(widrow, name).__doc__] == []
