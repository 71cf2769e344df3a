"""The rewrite engine: CSE, and tables of rules applied until none matches."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from pullback._ir.node import PICK, Node, Primitive, Step, uniform_value, walk
from pullback._ir.program import Program, replay


class Rule(NamedTuple):
    """A pattern is `(primitive or class of primitives, *patterns of the inputs)`, a name that
    matches any node, or a number that matches a tensor full of it. With no patterns for its
    inputs, a primitive matches whatever they are.

    `replace` and `when` get the matched node and then the named ones. The replacement must have
    the same values, bit for bit, `but` for what the rule owns up to on floats. `tests/proofs` holds
    every rule to that.
    """

    name: str
    pattern: tuple[Any, ...]
    replace: Callable[..., Node]
    when: Callable[..., object] | None = None
    but: Literal["rounding", "signs of zeros"] | None = None

    def apply(self, node: Node) -> Node | None:
        """The replacement of `node`, if the rule fits it."""
        named: list[Node] = []
        if _match(self.pattern, node, named) and (not self.when or self.when(node, *named)):
            return self.replace(node, *named)
        return None


def _fits(op: Primitive, wanted: Any) -> bool:
    return op is wanted or (isinstance(wanted, type) and isinstance(op, wanted))


def _match(pattern: Any, node: Node, named: list[Node]) -> bool:
    if isinstance(pattern, str):
        named.append(node)
        return True
    if not isinstance(pattern, tuple):
        return bool(uniform_value(node) == pattern)
    pairs = zip(pattern[1:], node.inputs, strict=False)
    return _fits(node.op, pattern[0]) and all(_match(inner, x, named) for inner, x in pairs)


class Rewriter:
    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = list(rules)
        self._by_op: dict[Primitive, list[Rule]] = {}

    def rules_for(self, op: Primitive) -> list[Rule]:
        if op not in self._by_op:
            self._by_op[op] = [rule for rule in self.rules if _fits(op, rule.pattern[0])]
        return self._by_op[op]

    def __call__(self, program: Program) -> Program:
        def body(inputs: list[Node]) -> Any:
            run = _Pass(self, inputs)
            return program.interpret(inputs, run.step)

        return Program.build(program.inputs, body)


class _Pass:
    def __init__(self, rewriter: Rewriter, inputs: list[Node]) -> None:
        self.rewriter, self.final = rewriter, set(inputs)
        self.made: dict[Any, Any] = {}

    def step(self, step: Step | Node, inputs: list[Node]) -> Any:
        key = step.op, step.params, *inputs
        if key not in self.made:
            node = replay(step, inputs)  # type: ignore[arg-type]
            if isinstance(node, Node):
                node = self._rewrite(node)
            self.final.update(node if isinstance(node, list) else [node])
            self.made[key] = node
        return self.made[key]

    def _rewrite(self, node: Node) -> Node:
        for rule in self.rewriter.rules_for(node.op):
            if (replacement := rule.apply(node)) is not None:
                assert replacement.type == node.type, rule.name
                return self._adopt(replacement)
        return node

    def _adopt(self, replacement: Node) -> Node:
        """Rewrite the few new nodes that a rule made."""
        new: dict[Node, Node] = {}
        for node in walk([replacement], self.final.__contains__):
            assert node in self.final or node.op is not PICK
            new[node] = (
                node if node in self.final else self.step(node, [new[x] for x in node.inputs])
            )
        return new[replacement]
