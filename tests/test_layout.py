"""The structure of the source: imports go one way, and each class of the core has its own name."""

import ast
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import pullback as pb

ROOT = Path(pb.__file__).parent


@pytest.fixture(scope="module")
def modules():
    paths = {path: path.relative_to(ROOT.parent).with_suffix("") for path in ROOT.rglob("*.py")}
    return {
        ".".join(name.parts).removesuffix(".__init__"): ast.parse(path.read_text("utf-8"))
        for path, name in paths.items()
    }


def find_imports(name, modules):
    """The modules that one imports: at its top, in functions, or only for type checkers."""
    nodes = ast.walk(modules[name])
    if name == "pullback":  # its nested imports only declare what `__getattr__` loads on first use
        nodes = modules[name].body
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{name} has a relative import"
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (x if x in modules else node.module for x in inner)


def find_cycle(modules):
    graph = {name: set(find_imports(name, modules)) for name in modules}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_no_files_import_each_other_in_a_circle(modules):
    assert find_cycle(modules) is None


@pytest.mark.parametrize(
    "back", ["import p.a", "def f():\n from p import a", "if TYPE_CHECKING:\n from p.a import A"]
)
def test_every_kind_of_import_counts(back):
    sources = {"p.a": "from p.b import B", "p.b": back}
    assert set(find_cycle({name: ast.parse(x) for name, x in sources.items()})) == {"p.a", "p.b"}


def test_no_two_classes_of_the_core_share_a_name(modules):
    homes = defaultdict(list)
    for name, tree in modules.items():
        if name.startswith("pullback._") and not name.startswith("pullback._files"):
            for node in ast.walk(tree):
                if isinstance(node, ast.ClassDef):
                    homes[node.name.lstrip("_")].append(name)
    assert homes["Tensor"] == ["pullback._tensor.tensor"]
    assert {name: found for name, found in homes.items() if len(found) > 1} == {}
