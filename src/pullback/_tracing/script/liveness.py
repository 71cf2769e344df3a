"""Which variables a loop or branch has to pass on: those that it assigns, and are read later."""

import ast
from collections.abc import Sequence

from pullback._tracing.script.jumps import walk_scope


def list_assigned(nodes: Sequence[ast.AST]) -> set[str]:
    found, hidden = set[str](), set[ast.AST]()
    for node in walk_scope(nodes):
        if isinstance(node, ast.comprehension):
            hidden.update(ast.walk(node.target))
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.update([node.id] * (node not in hidden))
        elif isinstance(node, ast.alias):
            found.add((node.asname or node.name).partition(".")[0])
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            found.add(name)  # a definition, a handler or a pattern
    return found


def _list_read(*nodes: ast.AST) -> set[str]:
    found: set[str] = set()
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
    return found


def _list_targets(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Tuple | ast.List):
        return set[str]().union(*map(_list_targets, node.elts))
    return {node.id} if isinstance(node, ast.Name) else set()


def find_live(function: ast.FunctionDef) -> dict[ast.AST, set[str]]:
    """For each loop and branch, the names that may be read after it, or at a later step."""
    inner = (
        x
        for x in walk_scope(function.body)
        if isinstance(x, ast.FunctionDef | ast.Lambda | ast.ClassDef)
    )
    captured, found = _list_read(*inner), dict[ast.AST, set[str]]()

    def before(body: Sequence[ast.stmt], live: set[str]) -> set[str]:
        for node in reversed(body):
            live = before_one(node, live)
        return live

    def before_one(node: ast.stmt, live: set[str]) -> set[str]:
        if isinstance(node, ast.Assign):
            return live.difference(*map(_list_targets, node.targets)) | _list_read(node)
        if isinstance(node, ast.If):
            found[node] = live | captured
            return before(node.body, live) | before(node.orelse, live) | _list_read(node.test)
        if isinstance(node, ast.For | ast.While):
            live = live | ({getattr(node, "stop", "")} - {""})
            is_for = isinstance(node, ast.For)
            head = live if is_for else live | _list_read(node.test)  # type: ignore[union-attr]
            own = _list_targets(node.target) if is_for else set()  # type: ignore[union-attr]
            while not (first := before(node.body, head) - own) <= head:
                head = head | first
            found[node] = head | captured
            return head | (_list_read(node.iter, node.target) if is_for else set())  # type: ignore[union-attr]
        live = live | _list_read(node)  # an exception may skip any assignment
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            for owner in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                for field in ("body", "orelse", "finalbody"):
                    before(getattr(owner, field, ()), live)
        return live

    before(function.body, set())
    return found
