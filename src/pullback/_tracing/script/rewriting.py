"""Rewriting a function so that its control flow, calls and stores go through hooks.

Python still runs everything else, at the user's own lines. The body of a loop or branch becomes an
inner function, whose closure gives the hooks its variables.
"""

import ast
import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any

from pullback._tracing.script.comprehensions import find_name, write_loops
from pullback._tracing.script.jumps import remove_jumps, walk_scope
from pullback._tracing.script.liveness import find_live, list_assigned
from pullback._tracing.script.reading import SourceError, find_definition, list_code

HOOKS, ITEM = ".hooks", ".item"
_COMPARISONS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}


def _load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _hook(name: str, at: ast.AST, *args: Any) -> ast.expr:
    given = [x if isinstance(x, ast.AST) else ast.Constant(x) for x in args]
    call = ast.Call(ast.Attribute(_load(HOOKS), name, ast.Load()), given, [])  # type: ignore[arg-type]
    if isinstance(at, ast.stmt) and hasattr(at, "body"):  # errors name its first line
        at = getattr(at, "test", None) or getattr(at, "iter", at)
    return ast.copy_location(call, at)


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _delay(node: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Lambda(_parameters(), node), node)


def _define(name: str, parameters: Sequence[str], body: list[ast.stmt]) -> ast.FunctionDef:
    (node,) = ast.parse("def f(): pass").body  # whatever fields this Python has
    assert isinstance(node, ast.FunctionDef)
    node.name, node.args, node.body = name, _parameters(*parameters), body
    return node


def _binds(node: ast.AST) -> bool:
    return any(isinstance(x, ast.NamedExpr) for x in walk_scope([node]))


class _Translator(ast.NodeTransformer):
    """For the body of one function."""

    def __init__(self, function: ast.FunctionDef | None = None) -> None:
        own = list(walk_scope(function.body)) if function else []
        self._globals, self._nonlocals = (
            {name for x in own if isinstance(x, kind) for name in x.names}
            for kind in (ast.Global, ast.Nonlocal)
        )
        self._live = find_live(function) if function else {}
        parameters = [*function.args.posonlyargs, *function.args.args] if function else []
        self._definitions: list[ast.stmt] | None = None  # those that the current statement needs
        self._self = parameters[0].arg if parameters else None

    def rewrite(self, function: ast.FunctionDef) -> None:
        own = sorted(list_assigned(function.body) - self._globals - self._nonlocals)
        # An annotation makes a name local, as the inner functions need it to be.
        declared = [
            ast.AnnAssign(ast.Name(x, ast.Store()), ast.Constant(None), None, 1) for x in own
        ]
        function.body = [*self._declare(self._nonlocals), *declared, *self._convert(function.body)]

    def _declare(self, names: Iterable[str]) -> list[ast.stmt]:
        outer = sorted(set(names) - self._globals)
        found = [ast.Global(sorted(self._globals)), ast.Nonlocal(outer)]
        return [x for x in found if x.names]  # type: ignore[attr-defined]

    def _convert(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        done: list[ast.stmt] = []
        for node in body:
            is_simple = not hasattr(node, "body")
            if is_simple and (outer := list_assigned([node]) & (self._globals | self._nonlocals)):
                done.append(ast.Expr(_hook("note_effect", node, f"assigning to `{min(outer)}`")))
            outer_definitions, self._definitions = self._definitions, []
            new = self.visit(node)
            done += [*self._definitions, *(new if isinstance(new, list) else [new])]
            self._definitions = outer_definitions
        return done or [ast.Pass()]

    def generic_visit(self, node: Any) -> Any:
        """Its blocks of statements go through `_convert`."""
        names = ("body", "orelse", "finalbody") if not isinstance(node, ast.expr) else ()
        blocks = {name: getattr(node, name) for name in names if getattr(node, name, None)}
        vars(node).update({name: [] for name in blocks})
        super().generic_visit(node)
        vars(node).update({name: self._convert(block) for name, block in blocks.items()})
        return node

    def _block(
        self, name: str, at: ast.stmt, body: list[ast.stmt], names: set[str], *parameters: str
    ) -> ast.stmt:
        return ast.copy_location(_define(name, parameters, [*self._declare(names), *body]), at)

    def _list_passed(self, node: ast.stmt, names: set[str]) -> tuple[str, ...]:
        return tuple(sorted(names & self._live[node] - self._globals - self._nonlocals))

    def visit_If(self, node: ast.If) -> Any:
        names = list_assigned([*node.body, *node.orelse])
        passed, test = self._list_passed(node, names), self.visit(node.test)
        return [
            self._block(".yes", node, self._convert(node.body), names),
            self._block(".no", node, self._convert(node.orelse), names),
            ast.Expr(_hook("branch", node, test, _load(".yes"), _load(".no"), passed)),
        ]

    def visit_For(self, node: ast.For) -> Any:
        names = list_assigned([node.target, *node.body])
        passed, items = self._list_passed(node, names), self.visit(node.iter)
        take = ast.copy_location(ast.Assign([node.target], _load(ITEM)), node.target)
        return [
            self._block(".body", node, self._convert([take, *node.body]), names, ITEM),
            ast.Expr(
                _hook("loop_over", node, items, _load(".body"), passed, getattr(node, "stop", None))
            ),
        ]

    def visit_While(self, node: ast.While) -> Any:
        names = list_assigned([node.test, *node.body])
        passed, test = self._list_passed(node, names), ast.Return(self.visit(node.test))
        stop = getattr(node, "stop", None)
        return [
            self._block(".test", node, [ast.copy_location(test, node.test)], names),
            self._block(".body", node, self._convert(node.body), names),
            ast.Expr(_hook("loop_while", node, _load(".test"), _load(".body"), passed, stop)),
        ]

    def visit_Try(self, node: ast.Try) -> Any:
        note = [ast.Expr(_hook("note_effect", node, "`try`"))] * bool(node.handlers)
        return [*note, self.generic_visit(node)]

    def visit_Assert(self, node: ast.Assert) -> Any:
        error = ast.Call(_load("AssertionError"), [node.msg] if node.msg else [], [])
        fails = ast.If(
            ast.UnaryOp(ast.Not(), node.test), [ast.copy_location(ast.Raise(error, None), node)], []
        )
        self._live[ast.fix_missing_locations(ast.copy_location(fails, node))] = set()
        return self.visit(fails) if __debug__ else ast.Pass()

    def visit_Raise(self, node: ast.Raise) -> Any:
        self.generic_visit(node)
        node.exc = node.exc and _hook("make_error", node, _delay(node.exc))
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name):
            return node
        before = _hook("lift_updated", node, _load(node.target.id))
        return [
            ast.copy_location(ast.Assign([ast.Name(node.target.id, ast.Store())], before), node),
            node,
        ]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return self.visit(ast.copy_location(plain, node))

    def visit_Global(self, node: ast.stmt) -> Any:
        return ast.Pass()

    visit_Nonlocal = visit_Global  # noqa: N815

    def visit_ClassDef(self, node: ast.stmt) -> Any:
        return node

    visit_AsyncFunctionDef = visit_ClassDef  # noqa: N815

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        if not any(isinstance(x, ast.Yield | ast.YieldFrom) for x in walk_scope(node.body)):
            remove_jumps(node)
            _Translator(node).rewrite(node)
        return node

    def visit_Lambda(self, node: ast.Lambda) -> Any:
        with self._in_inner_scope():
            node.body = self.visit(node.body)
        return node

    @contextmanager
    def _in_inner_scope(self) -> Iterator[None]:
        """A definition before the statement would not see its variables."""
        outer, self._definitions = self._definitions, None
        yield
        self._definitions = outer

    def visit_GeneratorExp(self, node: ast.expr) -> Any:
        with self._in_inner_scope():
            return self.generic_visit(node)

    def visit_ListComp(self, node: ast.expr) -> Any:
        return _hook("note_new", node, self.visit_GeneratorExp(node))

    def _call_on_loops(self, node: ast.Call, name: str) -> ast.expr:
        """The hook chooses between the comprehension and the same as loops."""
        items: Any = node.args[0]
        assert self._definitions is not None
        title = f".loops{len(self._definitions)}"
        loops = write_loops(name, items, _define(title, [".ITEMS", ".COLLECT"], []))
        self._definitions.append(self.visit(loops))
        first, items.generators[0].iter = items.generators[0].iter, _load(".ITEMS")
        plain = ast.Lambda(_parameters(".ITEMS"), self.visit(items))
        function, source = self.visit(node.func), self.visit(first)
        return _hook("call_on_loops", node, function, name, source, _load(title), plain)

    def visit_Name(self, node: ast.Name) -> Any:
        return _hook("lift", node, node) if isinstance(node.ctx, ast.Load) else node

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> Any:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            return _hook("lift", node, node)
        node.value = _hook("target", node, node.value)
        return node

    visit_Subscript = visit_Attribute  # noqa: N815

    def visit_match_case(self, node: ast.match_case) -> Any:
        node.guard, node.body = node.guard and self.visit(node.guard), self._convert(node.body)
        return node

    def _visit_container(self, node: Any) -> Any:
        is_made = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        return (
            _hook("note_new", node, self.generic_visit(node))
            if is_made
            else self.generic_visit(node)
        )

    visit_List = visit_Dict = visit_Set = _visit_container  # noqa: N815
    visit_DictComp = visit_SetComp = visit_ListComp  # noqa: N815

    def visit_Call(self, node: ast.Call) -> Any:
        if self._definitions is not None and (name := find_name(node)):
            return self._call_on_loops(node, name)
        name = getattr(node.func, "id", None)
        if name == "super" and not node.args and self._self:
            node.args = [_load("__class__"), _load(self._self)]
            return node
        self.generic_visit(node)
        if name == "print":
            node.args = [
                self._split_text(x) if isinstance(x, ast.JoinedStr) else x for x in node.args
            ]
        node.func = node.func if name == ".COLLECT" else _hook("resolve", node, node.func)
        return node

    def _split_text(self, node: ast.JoinedStr) -> ast.expr:
        """An f-string that is printed is formatted when its values are known."""
        fields = (
            (x.value, ast.Constant(x.conversion), x.format_spec or ast.Constant(""))
            if isinstance(x, ast.FormattedValue)
            else (x, ast.Constant(-1), ast.Constant(""))
            for x in node.values
        )
        return _hook("Formatted", node, *(ast.Tuple(list(field), ast.Load()) for field in fields))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if _binds(self.generic_visit(node)):
            return node
        return _hook("choose", node, node.test, _delay(node.body), _delay(node.orelse))

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        if _binds(self.generic_visit(node)):
            return node
        return _hook("combine", node, isinstance(node.op, ast.And), *map(_delay, node.values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        self.generic_visit(node)
        return _hook("negate", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> Any:
        names = tuple(_COMPARISONS.get(type(op)) for op in node.ops)
        if _binds(self.generic_visit(node)) or len(names) == 1 or None in names:
            return node
        return _hook("compare", node, names, node.left, *map(_delay, node.comparators))


_translated: set[CodeType] = set()


def is_translated(f: FunctionType) -> bool:
    return f.__code__ in _translated


def _translate_code(f: FunctionType) -> CodeType:
    code, node = f.__code__, copy.deepcopy(find_definition(f))
    if isinstance(node, ast.Lambda):
        lambda_, result = node, ast.copy_location(ast.Return(node.body), node.body)
        node = ast.copy_location(_define("<lambda>", (), [result]), node)
        node.args = lambda_.args
    if any(isinstance(x, ast.Yield | ast.YieldFrom) for x in walk_scope(node.body)):
        raise SourceError("it is a generator")
    node.name, node.decorator_list = f".{node.name}", []  # its own name still means what it did
    inner: ast.stmt = _Translator().visit(node)
    *outer, _ = code.co_qualname.split(".")
    if owner := next(
        (
            a
            for a, b in zip(outer[::-1], ["", *outer[::-1]], strict=False)
            if "<locals>" not in (a, b)
        ),
        None,
    ):
        (wrapper,) = ast.parse(f"class {owner}: pass").body  # so that private names are mangled
        wrapper.body = [inner]  # type: ignore[attr-defined]
        inner = ast.copy_location(wrapper, node)
    free = [HOOKS, *code.co_freevars]
    own = [ast.Global([owner])] if owner and owner not in free else []
    module = ast.Module([ast.copy_location(_define(".outer", free, [*own, inner]), node)], [])
    compiled = compile(
        ast.fix_missing_locations(module), code.co_filename, "exec", dont_inherit=True
    )
    new = next(x for x in list_code(compiled) if x.co_name == node.name)
    new = _rename(new, code)
    _translated.update(x for x in list_code(new) if not x.co_flags & 0x20 or x.co_name[0] == "<")
    return new


def _rename(code: CodeType, like: CodeType) -> CodeType:
    """Tracebacks then show the user's function, also for the bodies of its loops."""
    consts = tuple(_rename(x, like) if isinstance(x, CodeType) else x for x in code.co_consts)
    if not code.co_name.startswith("."):
        return code.replace(co_consts=consts)
    return code.replace(co_consts=consts, co_name=like.co_name, co_qualname=like.co_qualname)


@lru_cache(maxsize=4096)
def _find_code(code: CodeType, file: str) -> list[CodeType]:
    return []


def translate(f: FunctionType, hooks: Any) -> FunctionType:
    """`f`, with the same globals and closure. It raises `SourceError` if it cannot be read."""
    if not (found := _find_code(f.__code__, f.__code__.co_filename)):
        found.append(_translate_code(f))
    cells = {
        HOOKS: CellType(hooks),
        **dict(zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)),
    }
    closure = tuple(cells[name] for name in found[0].co_freevars)
    new = FunctionType(found[0], f.__globals__, f.__name__, f.__defaults__, closure)
    new.__kwdefaults__ = f.__kwdefaults__
    return new
