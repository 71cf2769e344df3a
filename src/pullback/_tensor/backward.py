"""`backward`: one program for the tape behind a tensor, which gives values and gradients."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from pullback._ir.data_sizes import find_needed
from pullback._ir.node import DATA, PICK, SPENT, TAPED, Node, data, describe, walk
from pullback._ir.program import Program, memoize_on_program
from pullback._ir.source import here
from pullback._primitives.arithmetic import add, cast, stop_gradient
from pullback._primitives.higher_order import (
    call,
    find_active_inputs,
    find_active_outputs,
    has_jitted_call,
    types_of,
)
from pullback._primitives.masks import Mask, cut, select_masked
from pullback._runtime.execute import get_settings, has_prints
from pullback._support.devices import GPUS
from pullback._support.dtypes import HALF, INEXACT, KIND, float32
from pullback._tensor import hooks
from pullback._tensor.adjoint import PassRequest, compile_adjoint, derive_adjoint
from pullback._tensor.conversion import node_of
from pullback._tensor.effects import call_in_order, has_effects
from pullback._tensor.evaluation import (
    changing,
    count_references,
    evaluate,
    has_value,
    settle_all,
    with_siblings,
)
from pullback._tensor.failures import raise_errors_of
from pullback._tensor.in_place import UNFINISHED
from pullback._tensor.scope import MARK, TapeLeaf, detach_node, find_tape, read, tracing
from pullback._tensor.sparse_rows import join_rows, split_rows, unpack
from pullback._tensor.tape import latest
from pullback._tensor.tensor import Tensor, peek, wrap


def is_spent(node: Node) -> bool:
    """Whether its history has been freed, perhaps on the way back from another result."""
    if node.op is PICK and node.flags & TAPED and not node.inputs[0].flags & TAPED:
        return True
    return bool(node.flags & SPENT and not node.flags & TAPED)


def ends_tape(node: Node) -> bool:
    return type(node) is TapeLeaf or not node.flags & TAPED or is_spent(node)


def _is_known(node: Node) -> bool:
    """Whether a program that also computes what is pending off the tape takes it as an input."""
    if not node.flags & (TAPED | SPENT):
        return node.value is not None or node.op is UNFINISHED
    return type(node) is TapeLeaf or (node.dtype is not None and is_spent(node))


def _with_assigned(order: list[Node]) -> list[Node]:
    """Add the pending values that were assigned from this graph, such as running statistics."""
    if not (assigned := tracing.assigned):
        return order
    seen = set(order)
    while assigned:
        if (node := assigned.popleft()()) and node.value is None and node not in seen:
            behind = walk([node], lambda x: x in seen or _is_known(x))
            new = [x for x in behind if x not in seen]
            if len(new) < len(behind) and not any(x.op.overwrites or x.device in GPUS for x in new):
                order += new
                seen.update(new)
    return order


class _TapeProgram:
    """The tape behind `root`, as a program. With `is_whole`, all else that is pending joins it.

    The program also gives the values that someone still holds, such as logits or a batch's
    statistics, so that they are not computed a second time.
    """

    _values: Sequence[Node] = ()  # of the outputs, from a lazy call

    def __init__(self, root: Node, is_whole: bool) -> None:
        is_input = _is_known if is_whole else ends_tape
        self.is_whole, self.inputs, self.steps = is_whole, list[Node](), list[Node]()
        for node in _with_assigned(walk([root], is_input)) if is_whole else walk([root], is_input):
            (self.inputs if is_input(node) else self.steps).append(node)
        del node  # it would count as a holder
        self.steps = with_siblings(self.steps, self.inputs)
        program = Program.of(self.inputs, [root], self.steps)
        counts = zip(count_references(self.steps), _count_uses(program), self.steps, strict=True)
        held = tuple([all_ > own and node.value is None for all_, own, node in counts])
        self.program, first = _with_held(program, held), len(self.inputs)
        self.outputs = [root, *[self.steps[at - first] for at in self.program.outputs[1:]]]
        spent, reached = tuple(map(is_spent, self.inputs)), find_active_inputs(program)
        if any(spent) and find_active_outputs(program, spent)[0]:
            raise RuntimeError(
                "backward: this tape has been freed; pass retain_graph=True to go through it twice"
            )
        pairs = zip(self.inputs, reached, strict=True)
        self.active = tuple([type(x) is TapeLeaf and is_reached for x, is_reached in pairs])
        self.leaves: list[Any] = select_masked(self.inputs, self.active)
        self.inner = [x for x in select_masked(self.steps, _find_inner(program)) if x.flags & TAPED]

    def pull(
        self, seed: Node | None, probes: list[Node], cuts: dict[Node, Node]
    ) -> dict[Node, Node]:
        """The gradients of the leaves and `probes`, where those of the `cuts` are given."""
        places = (
            {x: at for at, x in enumerate(self.steps, len(self.inputs))} if probes or cuts else {}
        )
        marked = (tuple(map(places.__getitem__, nodes)) for nodes in (probes, cuts))
        request = PassRequest(self.active, seed is not None, *marked)
        operands = [*self.inputs, *filter(None, [seed]), *cuts.values()]
        is_plain = self.is_whole and not (has_effects(self.program) or has_prints(self.program))
        parts, counts = (self._run if is_plain else self._call)(request, operands)
        wanted = [*self.leaves, *probes]
        return dict(zip(wanted, unpack(parts, counts, types_of(wanted)), strict=True))

    def _run(self, request: PassRequest, operands: list[Node]) -> tuple[list[Node], list[int]]:
        if pending := [x for x in operands if x.value is None]:
            evaluate(pending)
        run, counts = compile_adjoint(self.program, request, get_settings())
        values, arrays = cut(run([x.value for x in operands]), len(self.outputs))
        settle_all(self.outputs, values)
        source, device = here(), self.outputs[0].device
        return [data(array, None, source, device) for array in arrays], counts

    def _call(self, request: PassRequest, operands: list[Node]) -> tuple[list[Node], list[int]]:
        adjoint, counts = derive_adjoint(self.program, request)
        operands = list(map(detach_node, operands))
        results = call_in_order(call, adjoint, operands, has_jitted_call(self.program))
        self._values, parts = cut(results, len(self.outputs))
        if not tracing.scope:  # or one bad batch would spoil what the others have added up
            raise_errors_of(parts)
        return parts, counts

    def free(self) -> None:
        """Let go of the history. Outputs that are still pending now come from the backward call."""
        behind = set(find_needed(self._values, has_value)) if self._values else set()
        for node, value in zip(self.outputs, self._values, strict=False):
            if node.value is None and node not in behind:
                node.op, node.inputs, node.params = MARK, (value,), ()
        for node in self.inner:
            node.flags = node.flags & ~TAPED | SPENT
            if node.value is not None:
                node.op, node.inputs, node.params = DATA, (), ()


@memoize_on_program
def _count_uses(program: Program) -> list[int]:
    """For each step, how many operands of the others it is."""
    uses = Counter([at for step in program.steps for at in step.inputs])
    return [uses[at] for at in range(len(program.inputs), len(program.types))]


@memoize_on_program
def _with_held(program: Program, held: Mask) -> Program:
    """With the `held` steps as further outputs. For a view, its input will do.

    A detached value gets its own, so that it lets go of the tape behind it.
    """
    first, wanted = len(program.inputs), set[int]()
    for at, step in reversed(list(enumerate(program.steps, first))):
        if (held[at - first] or at in wanted) and step.dtype is not None:
            is_free = not step.inputs or (step.op.view and step.op not in (PICK, stop_gradient))
            wanted.discard(at)
            wanted.update(step.inputs if is_free else [at])
    others = sorted(at for at in wanted - {*program.outputs} if at >= first)
    return program.with_outputs((*program.outputs, *others))


@memoize_on_program
def _find_inner(program: Program) -> Mask:
    """The steps that the derivative passes through, with the other results of those."""
    reached, steps = set(program.outputs), list(enumerate(program.steps, len(program.inputs)))
    for at, step in reversed(steps):
        if at in reached and step.op.smooth and (step.dtype is None or step.dtype in INEXACT):
            reached.update(step.inputs)
    return tuple(at in reached or (x.op is PICK and x.inputs[0] in reached) for at, x in steps)


def _check_seed(root: Node, gradient: Any) -> Node | None:
    if gradient is not None:
        seed = node_of(gradient, root.dtype)
        if seed.shape != root.shape:
            raise ValueError(f"backward: the gradient has shape {seed.shape}, not {root.shape}")
        return seed
    if root.size != 1 or KIND[root.dtype] != "f":
        raise TypeError(
            f"backward: needs a gradient, since {describe(*root.type)} is not one real number"
        )
    return None


def backward(y: Tensor, gradient: Any, retain_graph: bool) -> None:
    if tape := find_tape("backward"):
        tape.has_backward = True
    read(y)
    if not (root := peek(y)).flags & (TAPED | SPENT):
        raise RuntimeError("backward: this tensor depends on none that called requires_grad_()")
    seed = _check_seed(root, gradient)
    with changing:
        recorded = _TapeProgram(root, not tape and root.device not in GPUS)
    if not all(leaf.owner for leaf in recorded.leaves):
        raise RuntimeError(
            "backward: inside jit, the tape leads to a tensor that was computed on the tape "
            f"outside, at {here().quote()}\nMove that computation into the jitted function."
        )
    probes = _find_probes(recorded.inner)
    gradients = recorded.pull(seed, probes, {})
    if hooks.of_nodes or hooks.of_leaves:
        _run_hooks(recorded, seed, probes, gradients)
    for node, part in gradients.items():
        owners = [node.owner] if type(node) is TapeLeaf else []
        for owner in owners + hooks.retained.get(node, []) if hooks.retained else owners:
            if owner and (x := owner()) is not None:
                x.grad = wrap(part) if (before := x.grad) is None else _add_to_grad(before, part)
    latest.leaves = [leaf.owner for leaf in recorded.leaves]
    if not retain_graph:
        with changing:
            recorded.free()


def _find_probes(inner: list[Node]) -> list[Node]:
    if not (hooks.of_nodes or hooks.retained):
        return []
    return [node for node in inner if hooks.of_nodes.get(node) or node in hooks.retained]


def _run_hooks(
    recorded: _TapeProgram, seed: Node | None, probes: list[Node], gradients: dict[Node, Node]
) -> None:
    """Later values go first. A gradient that a hook replaces takes another pass for the rest."""
    cuts: dict[Node, Node] = {}
    for at, node in reversed(list(enumerate(probes))):
        if (new := _apply(hooks.find_hooks(node), gradients[node])) is not gradients[node]:
            gradients[node] = cuts[node] = new
            gradients |= recorded.pull(seed, probes[:at], cuts)
    for leaf in recorded.leaves:
        gradients[leaf] = _apply(hooks.find_hooks(leaf), gradients[leaf])


def _apply(functions: list[Callable[[Tensor], Any]], gradient: Node) -> Node:
    for hook in functions:
        result = hook(given := wrap(gradient))
        new = node_of(given if result is None else result, gradient.dtype)
        if new.shape != gradient.shape:
            raise ValueError(
                f"backward: a hook gave a gradient of shape {new.shape}, not {gradient.shape}"
            )
        gradient = detach_node(new) if new is not gradient else new
    return gradient


def _add_to_grad(grad: Tensor, part: Node) -> Tensor:
    """A gradient of a half type remembers its float32 sum, for as long as nothing changes it."""
    node = read(grad)
    if (ours := split_rows(node)) and (theirs := split_rows(part)):
        return wrap(join_rows(node.type, ours + theirs))
    if part.dtype not in HALF:
        return wrap(add(node, part))
    rounded, exact = getattr(grad, "_total", (None, None))
    total = add(exact if rounded is node else cast(node, float32), cast(part, float32))
    grad = wrap(cast(total, part.dtype))
    grad._total = grad._node, total
    return grad
