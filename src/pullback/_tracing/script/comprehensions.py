"""Writing `sum(f(x) for x in xs)`, `np.array([...])` and their like as loops."""

import ast
import copy
from typing import Any

from pullback._tracing.script.jumps import walk_scope

# By the name that is called: the first result, and the body of the innermost loop.
_START = {"sum": "0", "any": "False", "all": "True"}
_STEPS = {
    "sum": "RESULT = RESULT + ELEMENT",
    "any": "if ELEMENT: return True",
    "all": "if not ELEMENT: return False",
    **{f: f"RESULT = ELEMENT if RESULT is None else {f}(RESULT, ELEMENT)" for f in ("max", "min")},
    **dict.fromkeys(("array", "asarray", "stack"), "RESULT = COLLECT(RESULT, ELEMENT)"),
}
FOLDS = ("sum", "any", "all", "max", "min")


class _Filler(ast.NodeTransformer):
    def __init__(self, element: ast.expr) -> None:
        self._element = element

    def visit_Name(self, node: ast.Name) -> Any:
        if node.id == "ELEMENT":
            return copy.deepcopy(self._element)
        node.id = f".{node.id}" if node.id.isupper() else node.id
        return node


def _parse(text: str, element: ast.expr) -> Any:
    (node,) = ast.parse(text).body
    for inner in ast.walk(node):
        ast.copy_location(inner, element)
    return _Filler(element).visit(node)


def find_name(call: ast.Call) -> str | None:
    """What it calls, if that may take its one argument as a loop."""
    name = getattr(call.func, "id", None) or getattr(call.func, "attr", None)
    if name not in _STEPS or len(call.args) != 1 or call.keywords:
        return None
    if not isinstance(items := call.args[0], ast.ListComp | ast.GeneratorExp):
        return None
    if any(isinstance(x, ast.NamedExpr) for x in walk_scope([items])):
        return None
    is_list, (first, *others) = isinstance(items, ast.ListComp), items.generators
    if name in ("any", "all"):  # a list is made in full
        return None if is_list else name
    is_plain = not others and not first.ifs
    return name if name == "sum" or (is_plain and (is_list or name in FOLDS)) else None


def write_loops(name: str, items: Any, definition: ast.FunctionDef) -> ast.FunctionDef:
    """`definition` takes the first iterable as `.ITEMS`, and the hook `.COLLECT`."""
    body = [_parse(_STEPS[name], items.elt)]
    for at, part in reversed(list(enumerate(items.generators))):
        for test in reversed(part.ifs):
            body = [ast.copy_location(ast.If(copy.deepcopy(test), body, []), test)]
        source = copy.deepcopy(part.iter) if at else ast.Name(".ITEMS", ast.Load())
        loop = ast.For(copy.deepcopy(part.target), ast.copy_location(source, part.iter), body, [])
        body = [ast.copy_location(loop, part.iter)]
    start = _parse(f"RESULT = {_START.get(name)}", items.elt)
    definition.body = [start, *body, _parse("return RESULT", items.elt)]
    return ast.fix_missing_locations(ast.copy_location(definition, items))
