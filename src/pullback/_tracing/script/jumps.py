"""Replacing `break`, `continue` and `return` by flags, which a traced branch can set."""

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

RESULT, RETURNED = ".result", ".returned"  # no user's name can start with a dot
_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef
Statements = list[ast.stmt]


class _Flags(NamedTuple):
    """Of one loop: whether it has ended, and whether this step has."""

    stop: str
    skip: str


def walk_scope(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all in them, apart from what is in a function or class."""
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES):
            yield from walk_scope(list(ast.iter_child_nodes(node)))


def _list_jumps(nodes: Sequence[ast.AST]) -> set[type]:
    """The kinds of jump that leave these statements."""
    found: set[type] = set()
    for node in nodes:
        if isinstance(node, ast.Break | ast.Continue | ast.Return):
            found.add(type(node))
        elif isinstance(node, ast.For | ast.While):
            found |= _list_jumps(node.body) & {ast.Return} | _list_jumps(node.orelse)
        elif not isinstance(node, (*_SCOPES, ast.expr)):
            found |= _list_jumps(list(ast.iter_child_nodes(node)))
    return found


def _always_leaves(body: Statements) -> bool:
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return _always_leaves(last.body) and _always_leaves(last.orelse)
    if isinstance(last, ast.While | ast.For) and ast.Break not in _list_jumps(last.body):
        is_endless = isinstance(last, ast.While) and bool(
            getattr(last.test, "value", None) in (True,)
        )
        return is_endless or _always_leaves(last.orelse)
    return isinstance(last, ast.Break | ast.Continue | ast.Return | ast.Raise)


def _assign(name: str, value: ast.expr | bool, at: ast.AST) -> ast.stmt:
    given = ast.Constant(value) if isinstance(value, bool) else value
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], given), at)


def _unless(flag: str, body: Statements) -> Statements:
    test = ast.UnaryOp(ast.Not(), ast.Name(flag, ast.Load()))
    return [ast.copy_location(ast.If(test, body, []), body[0])] if body else []


class _Remover:
    def __init__(self) -> None:
        self._loops: list[_Flags] = []
        self._count = 0

    def convert(self, body: Statements) -> Statements:
        done: Statements = []
        for at, node in enumerate(body):
            rest = body[at + 1 :]
            if (
                isinstance(node, ast.If)
                and rest
                and _always_leaves(node.body) != _always_leaves(node.orelse)
            ):
                (node.orelse if _always_leaves(node.body) else node.body).extend(rest)
                rest = []
            jumps, leaves = _list_jumps([node]), _always_leaves([node])
            done += self._convert_one(node)
            if jumps or not rest:
                flag = self._loops[-1].skip if self._loops else RETURNED
                return done if leaves else done + _unless(flag, self.convert(rest))
        return done

    def _convert_one(self, node: ast.stmt) -> Statements:
        if isinstance(node, ast.Return):
            flags = [RETURNED, *(flag for loop in self._loops for flag in loop)]
            result = _assign(RESULT, node.value or ast.Constant(None), node)
            return [result, *(_assign(flag, True, node) for flag in flags)]
        if isinstance(node, ast.Break | ast.Continue):
            return [
                _assign(flag, True, node)
                for flag in self._loops[-1][isinstance(node, ast.Continue) :]
            ]
        if isinstance(node, ast.For | ast.While):
            return self._convert_loop(node)
        if isinstance(node, ast.Try | ast.TryStar) and _list_jumps(node.body):
            flag = self._loops[-1].skip if self._loops else RETURNED
            node.orelse = _unless(flag, node.orelse)
        if not isinstance(node, _SCOPES):
            for owner in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                for field in ("body", "orelse", "finalbody"):
                    if hasattr(owner, field):
                        setattr(owner, field, self.convert(getattr(owner, field)))
        return [node]

    def _convert_loop(self, node: ast.For | ast.While) -> Statements:
        """The loop gets an attribute `stop`, with the name of that flag if it has one."""
        self._count += 1
        flags, jumps = _Flags(f".stop{self._count}", f".skip{self._count}"), _list_jumps(node.body)
        self._loops.append(flags)
        node.body = [_assign(flags.skip, False, node)] * bool(jumps) + self.convert(node.body)
        self._loops.pop()
        after, node.orelse = self.convert(node.orelse), []
        if not jumps - {ast.Continue}:
            return [node, *after]
        node.stop = flags.stop  # type: ignore[union-attr]
        return [_assign(flags.stop, False, node), node, *_unless(flags.stop, after)]


def remove_jumps(function: ast.FunctionDef) -> None:
    """Afterwards, at most its last statement is a `return`."""
    body, last = function.body, function.body[-1]
    if ast.Return not in _list_jumps(body[:-1] if isinstance(last, ast.Return) else body):
        ends = isinstance(last, ast.Return)
        function.body = _Remover().convert(body[: len(body) - ends]) + [last] * ends
        return
    body += [] if _always_leaves(body) else [ast.copy_location(ast.Return(None), last)]
    result = ast.copy_location(ast.Return(ast.Name(RESULT, ast.Load())), last)
    function.body = [_assign(RETURNED, False, body[0]), *_Remover().convert(body), result]
