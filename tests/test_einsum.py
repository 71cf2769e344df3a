"""einsum against NumPy's, brute force and finite differences."""

import functools
import itertools
import subprocess
import sys

import cotengra
import numpy as np
import opt_einsum
import pytest
from numerics import close, normal, same

import pullback as pb

CHAIN = "ab,bc,cd,de->ae", [normal(n, n + 2, n + 3) for n in range(4)]
SEMIRINGS = {
    "max_plus": (max, np.add, -np.inf),
    "min_plus": (min, np.add, np.inf),
    "max_times": (max, np.multiply, 0),
}


@pytest.fixture(autouse=True)
def _small_graphs_on_numpy():
    with pb.config(compile="auto"):
        yield


def random_case(seed, dots=True):
    """An equation with shared, repeated and lone labels, and operands that may broadcast."""
    rng = np.random.default_rng(seed)
    sizes = {label: rng.choice([0, 1, 2, 3], p=[0.03, 0.17, 0.4, 0.4]) for label in "abcZY"}
    stack, terms, shapes = rng.integers(1, 4, 2), [], []
    for _ in range(rng.integers(1, 5)):
        own = {label: 1 if rng.random() < 0.1 else size for label, size in sizes.items()}
        term = list(rng.choice(list(sizes), rng.integers(0, 4)))
        shape = [own[label] for label in term]
        if dots and rng.random() < 0.3:
            at = rng.integers(len(term) + 1)
            term.insert(at, "...")
            shape[at:at] = [n if rng.random() < 0.8 else 1 for n in stack[rng.integers(3) :]]
        terms.append("".join(term))
        shapes.append(shape)
    equation = ",".join(terms)
    if not dots or rng.random() < 0.7:
        output = [x for x in sizes if x in equation and rng.random() < 0.5]
        equation += "->" + "".join(rng.permutation(output + ["..."] * ("." in equation)))
    return equation, [np.array(rng.standard_normal(shape)) for shape in shapes]


def interleaved(equation, operands):
    def numbers(term):
        return [... if x == "." else ord(x) for x in term.replace("...", ".")]

    left, arrow, right = equation.partition("->")
    pairs = zip(operands, map(numbers, left.split(",")), strict=True)
    return [*itertools.chain(*pairs), *[numbers(right)] * bool(arrow)]


def brute_force(equation, operands, total, times, zero):
    left, output = equation.split("->")
    terms, sizes = left.split(","), {}
    for term, x in zip(terms, operands, strict=True):
        sizes |= {k: n for k, n in zip(term, x.shape, strict=True) if sizes.get(k, 1) == 1}
    result = np.full([sizes[label] for label in output], zero, float)
    for values in np.ndindex(*sizes.values()):
        index = dict(zip(sizes, values, strict=True))
        factors = (
            x[tuple(index[k] % n for k, n in zip(term, x.shape, strict=True))]
            for term, x in zip(terms, operands, strict=True)
        )
        place = tuple(index[label] for label in output)
        result[place] = total(result[place], functools.reduce(times, factors))
    return result


def test_random_equations():
    exotic = str.maketrans("YZabc", "7ß\u2003漢😀")  # in the same order
    for seed in range(500):
        equation, operands = random_case(seed)
        want = np.einsum(equation, *operands)
        close(pb.einsum(equation, *operands, optimize=[True, False, "dp"][seed % 3]), want)
        close(pb.einsum(equation.translate(exotic).replace(",", " , "), *operands), want)
        close(pb.einsum(*interleaved(equation, operands)), want)


def test_random_text_is_refused_or_read_as_numpy_reads_it():
    rng, read = np.random.default_rng(0), 0
    for _ in range(4000):
        text = "".join(rng.choice([*"iijjk,.->", "...", "->", "->"], rng.integers(7)))
        operands = [normal(0, *[2] * rng.integers(3)) for _ in range(rng.integers(1, 3))]
        output = text.partition("->")[2].replace(".", "")
        try:
            want = np.einsum(text, *operands)
        except ValueError:
            if len(set(output)) == len(output):  # NumPy has no diagonal outputs
                with pytest.raises(ValueError, match=r"^einsum: "):
                    pb.einsum(text, *operands)
        else:
            close(pb.einsum(text, *operands), want)
            read += 1
    assert read > 100


@pytest.mark.parametrize("seed", range(30))
def test_derivatives_and_vmap(seed):
    equation, operands = random_case(seed)
    operands[0] = np.array(operands[0] * (1 + 0.5j))
    f = functools.partial(pb.einsum, equation)
    pb.testing.check_grads(f, operands, order=1 + (seed < 8))
    *others, last = operands
    each = pb.vmap(lambda x: f(*others, x))(np.stack([last, 2 * last]))
    close(each, np.multiply.outer([1, 2], np.einsum(equation, *operands)))


@pytest.mark.parametrize("seed", range(100, 116))
def test_compiled(seed):
    equation, operands = random_case(seed)
    operands = [np.array(x * (1 + 0.5j) if seed % 2 else x) for x in operands]
    want = np.einsum(equation, *operands)
    value, (gradient, *_) = pb.jit(
        pb.value_and_grad(lambda xs: pb.sum(pb.real(pb.einsum(equation, *xs) * np.conj(want))))
    )(operands)
    close(value, np.vdot(want, want).real)
    close(np.vdot(np.asarray(gradient), operands[0]).real, value.item())  # it is linear in each


def test_diagonal_outputs(tier):
    for equation, shapes in [
        ("i->ii", [(3,)]),
        ("ij,j->jiji", [(2, 3), (3,)]),
        ("ii->iii", [(2, 2)]),
    ]:
        operands = [normal(0, *shape) for shape in shapes]
        want = brute_force(equation, operands, np.add, np.multiply, 0)
        close(pb.einsum(equation, *operands), want)
    close(pb.einsum("...i->...ii", np.ones((2, 3))), np.stack([np.eye(3)] * 2))
    same(pb.einsum("i->ii", np.array([np.inf, 1])), np.diag([np.inf, 1]))
    weights = normal(1, 3, 3)
    close(pb.grad(lambda v: pb.sum(pb.einsum("i->ii", v) * weights))(np.ones(3)), np.diag(weights))


def test_types():
    a, b = np.arange(6).reshape(2, 3) % 4, np.arange(12).reshape(3, 4) % 3
    for first, second in [("?", "?"), ("i1", "i1"), ("u1", "i2"), ("f2", "f2"), ("f8", "c8")]:
        x, y = a.astype(first), b.astype(second)
        for equation in ("ij,jk->ik", "ij,kl->k"):
            same(pb.einsum(equation, x, y), np.einsum(equation, x, y))
    assert pb.einsum(",i", 2.0, pb.ones(2, pb.float16)).dtype == pb.float16
    assert pb.einsum("i,i", [1, 2], [3, 4]).item() == 11


def test_every_way_to_choose_the_order():
    equation, operands = CHAIN
    for optimize in [
        *(True, False, None, "greedy", "optimal", "auto-hq", opt_einsum.DynamicProgramming()),
        [(2, 3), (1, 0), (0, 1)],
        np.array([[0, 3], [0, 1], [0, 1]]),
        [(0,), (0, 1, 3), (1,), (0, 1)],
        [(0, 1, 2, 3)],
        np.einsum_path(equation, *operands)[0],
        opt_einsum.contract_path(equation, *operands)[0],
    ]:
        close(pb.einsum(equation, *operands, optimize=optimize), np.linalg.multi_dot(operands))


@pytest.mark.filterwarnings("ignore::UserWarning:cotengra")  # of its optional packages
def test_cotengra():
    equation, operands = "ab,bcx,cd,dexx,eb->a", [normal(n, *[2] * n) for n in (2, 3, 2, 4, 2)]
    terms = equation[:-3].split(",")
    for optimize in [
        cotengra.GreedyOptimizer(),
        cotengra.OptimalOptimizer(),
        cotengra.AutoOptimizer(),
        cotengra.RandomGreedyOptimizer(seed=0, parallel=False),
        cotengra.ReusableHyperOptimizer(max_repeats=2, parallel=False),
        cotengra.array_contract_tree(terms, "a", dict.fromkeys("abcdex", 2)),
    ]:
        close(pb.einsum(equation, *operands, optimize=optimize), np.einsum(equation, *operands))


def test_the_path_is_followed():
    big, small = np.float32(1e30), np.float32(1e-30)
    for path, finite in [
        ([(0, 1), (0, 1)], False),
        ([(1, 2), (0, 1)], True),
        ([(0,), (0, 1), (0, 1)], True),
        ([(0,), (0, 2), (0, 1)], False),
    ]:
        assert pb.isfinite(pb.einsum(",,", big, big, small, optimize=path)).item() == finite


def test_an_optimiser_is_asked_once_for_each_shape():
    class Counting(opt_einsum.paths.PathOptimizer):
        calls = 0

        def __call__(self, inputs, output, size_dict, memory_limit=None):
            self.calls += 1
            return opt_einsum.paths.greedy(inputs, output, size_dict)

    optimizer = Counting()
    for n in (2, 3, 2, 3):
        m = normal(0, n, n)
        close(pb.einsum("ij,jk,kl", m, m, m, optimize=optimizer), m @ m @ m)
    assert optimizer.calls == 2


def test_two_operands_do_not_import_opt_einsum():
    code = "import sys, pullback as pb; pb.einsum('i,i', [1], [2]); print(*sys.modules)"
    assert "opt_einsum" not in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_many_axes_and_many_operands(tier):
    x, order = normal(0, *[2, 1, 1] * 10), np.random.default_rng(0).permutation(30).tolist()
    gate = normal(1, 2, 2)
    want = np.moveaxis(np.tensordot(gate, x, (1, 6)), 0, 6).transpose(order)
    output = [99 if label == 6 else label for label in order]
    close(pb.einsum(x, range(30), gate, [99, 6], output), want)
    full = pb.broadcast_to(1.0, [2] * 30)
    assert pb.einsum(full, range(30), gate, [99, 6], output).shape == (2,) * 30
    turn = np.array([[np.cos(0.01), -np.sin(0.01)], [np.sin(0.01), np.cos(0.01)]])
    count = 1000 if tier == "never" else 60
    ring = [item for i in range(count) for item in (turn, [i, (i + 1) % count])]
    close(pb.einsum(*ring), 2 * np.cos(0.01 * count))


@pytest.mark.parametrize("name", SEMIRINGS)
def test_semirings(name):
    for seed in range(80):
        equation, operands = random_case(seed, dots=False)
        if seed % 4 == 0 and equation[-1] != ">":
            equation += equation[-1]
        operands = [abs(x) if name == "max_times" else x for x in operands]
        f = functools.partial(pb.einsum, equation, semiring=name)
        got = (pb.jit(f) if seed < 5 else f)(*map(np.array, operands))
        close(got, brute_force(equation, operands, *SEMIRINGS[name]))
    same(pb.einsum("ij->i", np.ones((2, 0)), semiring=name), np.full(2, SEMIRINGS[name][2], float))
    f = functools.partial(pb.einsum, CHAIN[0], semiring=name)
    pb.testing.check_grads(f, list(map(abs, CHAIN[1])), order=2)


def test_the_gradient_of_a_shortest_path_marks_its_edges(tier):
    miles = np.array([[0, 1, 5, np.inf], [1, 0, 1, 7], [5, 1, 0, 1], [np.inf, 7, 1, 0]])

    def shortest(m):
        return pb.einsum("ij,jk,kl->il", m, m, m, semiring="min_plus")[0, 3]

    length, edges = pb.value_and_grad(shortest)(miles)
    assert length.item() == 3
    same(edges, np.eye(4, k=1))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("min_plus", "i1"),
        ("min_plus", "u1"),
        ("min_plus", "i8"),
        ("min_plus", "u8"),
        ("max_plus", "i4"),
    ],
)
def test_a_missing_road_stays_missing_among_integers(tier, name, dtype):
    info, best = np.iinfo(dtype), min if name == "min_plus" else max
    missing = info.max if name == "min_plus" else info.min
    values = [missing, info.max - 1, info.min + 1, 0, 3, -2 if info.min else 2]

    def plus(a, b):
        return missing if missing in (a, b) else min(max(a + b, info.min), info.max)

    x = np.array(values, dtype)
    sums = [[plus(a, b) for b in values] for a in values]
    assert pb.einsum("i,j->ij", x, x, semiring=name).tolist() == sums
    assert pb.einsum("i,j->i", x, x[:1], semiring=name).tolist() == [missing] * 6
    assert pb.einsum("i,i", x, x, semiring=name).item() == best(plus(a, a) for a in values)


def test_max_times_refuses_negative_numbers(tier):
    f, x = functools.partial(pb.einsum, "i,j->", semiring="max_times"), np.array([-3.0, 1.0])
    for g in (f, pb.jit(f), pb.grad(f)):
        with pytest.raises(ValueError, match="not negative"):
            g(abs(x), x).tolist()


def test_a_semiring_product_is_one_kernel():
    f = functools.partial(pb.einsum, "ij,jk->ik", semiring="max_plus")
    assert len(pb.explain(f, pb.ones((64, 64)), pb.ones((64, 64))).kernels) == 1


def test_errors():
    v, m = pb.ones(2), pb.ones((2, 3))
    huge = [item for i in range(4) for item in (pb.ones(1 << 20), [i])]
    for message, arguments, options in [
        ("at least one operand", ["i"], {}),
        ("is for 2 operands, but the call has 1", ["i,i", v], {}),
        (r"'ijk' names 3 axes, but operand 1 has shape \(2, 3\)", ["i,ijk", v, m], {}),
        ("'j' has size 3 in operand 0 and 2 in operand 1", ["ij,j", m, v], {}),
        ("'i' is on axes of different sizes", ["ii", m], {}),
        ("'k' is in the output but on no operand", ["i->k", v], {}),
        (r"needs '...' for the axes \(2,\)", ["...i->i", m], {}),
        ("do not broadcast", ["...,...", m, v], {}),
        ("'-' is not a label", ["i->i->i", v], {}),
        ("more than one ellipsis", [v, [..., ...]], {}),
        ("no semiring 'plus'", ["i", v], {"semiring": "plus"}),
        ("no search 'best'", ["i,i", v, v], {"optimize": "best"}),
        (r"step \(0, 2\) of the path", ["i,i", v, v], {"optimize": [(0, 2)]}),
        (r"step \(1, 1\) of the path", ["i,i", v, v], {"optimize": [(1, 1)]}),
        ("leaves 2 of the 3", ["i,i,i", v, v, v], {"optimize": [(0, 1)]}),
        ("at most 10 operands", [v, [0]] * 11, {"optimize": "optimal"}),
        ("over the limit of 10000", [v, [0]] * 10_001, {}),
        ("the result has 61 axes", ["i->" + "i" * 61, v], {}),
        ("the result has the shape .* too big", huge, {}),
        ("step 2 of the path has the shape .* too big", huge * 2, {"optimize": False}),
    ]:
        with pytest.raises(ValueError, match=f"^einsum: .*{message}"):
            pb.einsum(*arguments, **options)
    for message, arguments, options in [
        ("give an equation first", [v, v], {}),
        ("optimize must be", ["i,i", v, v], {"optimize": [0, 1]}),
        ("needs real numbers, not complex64", ["i", v * 1j], {"semiring": "max_plus"}),
    ]:
        with pytest.raises(TypeError, match=f"^einsum: .*{message}"):
            pb.einsum(*arguments, **options)
