"""Krylov methods for linear systems. Each takes `b` of about 1, and gives its last iterate."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import pullback as pb
from pullback._ir.program import Program, memoize_on_program
from pullback._primitives.arithmetic import subtract
from pullback._primitives.views import zeros
from pullback._solvers.implicit import attach, linearize_adjoint, settle
from pullback._solvers.pure import bind, run
from pullback._tensor.tensor import Tensor

Map: TypeAlias = Callable[[Tensor], Tensor]
ROUNDINGS = 100  # of `|a| |x|`: the residual that rounding may leave, however long the iteration


def inner(a: Tensor, b: Tensor) -> Tensor:
    return pb.sum(pb.conj(a) * b)


def square(x: Tensor) -> Tensor:
    return pb.sum(x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x)


def norm(x: Tensor) -> Tensor:
    """Unlike the root of `square`, it holds for a matrix of any scale."""
    return pb.linalg.vector_norm(x)


def ratio(a: Any, b: Tensor) -> Tensor:
    """`a / b`, or 0 at a breakdown."""
    return pb.where(b == 0, 0, a / b)


def orthogonalize(basis: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    """`w` less its parts along the rows of `basis`, and those parts: Gram-Schmidt, twice."""
    first = pb.conj(basis) @ w
    w = w - first @ basis
    second = pb.conj(basis) @ w
    return w - second @ basis, first + second


def iterate_cg(a: Map, m: Map, b: Tensor, x: Tensor, goal: Tensor, limit: Any, _: int) -> Tensor:
    def step(state: Any) -> Any:
        count, x, r, p, rho, _ = state
        q = a(p)
        alpha = ratio(rho, inner(p, q).real)
        r = r - alpha * q
        z = m(r)
        new = square(r) if z is r else inner(r, z).real
        size = pb.where(alpha == 0, 0, new if z is r else square(r))
        return count + 1, x + alpha * p, r, z + ratio(new, rho) * p, new, size

    z = m(r := b - a(x))
    start = 0, x, r, z, inner(r, z).real, square(r)
    return pb.while_loop(lambda s: (s[0] < limit) & (s[-1] > goal * goal), step, start)[1]  # type: ignore[no-any-return]


def iterate_bicgstab(
    a: Map, m: Map, b: Tensor, x: Tensor, goal: Tensor, limit: Any, _: int
) -> Tensor:
    def step(state: Any) -> Any:
        count, x, r, shadow, p, rho, _ = state
        v = a(y := m(p))
        s = r - (alpha := ratio(rho, inner(shadow, v))) * v
        t = a(z := m(s))
        r = s - (omega := ratio(inner(t, s), square(t))) * t
        new, size = inner(shadow, r), square(r)
        # Where the shadow residual has become orthogonal to the residual, start again.
        noise = pb.finfo(b.dtype).eps * pb.sqrt(size) * pb.sqrt(square(shadow))
        is_lost = (abs(new) <= noise) | (omega == 0)
        p = pb.where(is_lost, r, r + ratio(new * alpha, rho * omega) * (p - omega * v))
        shadow, rho = pb.where(is_lost, r, shadow), pb.where(is_lost, size, new)
        size = pb.where((alpha == 0) & (omega == 0), 0, size)
        return count + 1, x + alpha * y + omega * z, r, shadow, p, rho, size

    r = b - a(x)
    start = 0, x, r, r, r, inner(r, r), square(r)
    return pb.while_loop(lambda s: (s[0] < limit) & (s[-1] > goal * goal), step, start)[1]  # type: ignore[no-any-return]


def _minimize_residual(a: Map, r: Tensor, goal: Tensor, width: int) -> Tensor:
    """One cycle of GMRES. Givens rotations, gathered in `turn`, keep the projection triangular."""
    size, places = norm(r), pb.arange(width + 1)

    def step(state: Any) -> Any:
        j, basis, upper, turn = state
        w, column = orthogonalize(basis, a(basis[j]))
        below, column = norm(w), turn @ column
        pivot = pb.hypot(abs(column[j]), below)
        cosine, sine, top, bottom = (
            ratio(column[j], pivot),
            ratio(below, pivot),
            turn[j],
            turn[j + 1],
        )
        turn = turn.at[j].set(pb.conj(cosine) * top + sine * bottom)
        turn = turn.at[j + 1].set(cosine * bottom - sine * top)
        upper = upper.at[:, j].set(pb.where(places == j, pb.where(pivot == 0, 1, pivot), column))
        return j + 1, basis.at[j + 1].set(w * ratio(1, below)), upper, turn

    def goes_on(state: Any) -> Tensor:
        return (state[0] < width) & (size * abs(state[3][state[0], 0]) > goal)  # type: ignore[no-any-return]

    basis, eye = pb.zeros((width + 1, r.size), r.dtype), pb.eye(width + 1, dtype=r.dtype)
    start = 0, basis.at[0].set(r * ratio(1, size)), eye, eye
    j, basis, upper, turn = pb.while_loop(goes_on, step, start)
    return pb.linalg.solve_triangular(upper, pb.where(places < j, size * turn[:, 0], 0)) @ basis  # type: ignore[no-any-return]


def iterate_gmres(
    a: Map, m: Map, b: Tensor, x: Tensor, goal: Tensor, limit: Any, width: int
) -> Tensor:
    """Preconditioned on the right, so that it minimises the true residual."""

    def cycle(state: Any) -> Any:
        count, x, r, _ = state
        y = _minimize_residual(
            lambda v: pb.ravel(a(m(v.reshape(b.shape)))), pb.ravel(r), goal, width
        )
        x = x + m(y.reshape(b.shape))
        return count + 1, x, b - a(x), norm(r)

    def goes_on(state: Any) -> Tensor:
        size = norm(state[2])
        return (state[0] < limit) & (size > goal) & (size < 0.9999 * state[3])  # type: ignore[no-any-return]

    return pb.while_loop(goes_on, cycle, (0, x, b - a(x), np.inf))[1]  # type: ignore[no-any-return]


class Krylov(NamedTuple):
    """A method with its settings. It is also an `Inverse`, for the systems of derivatives.

    Its programs take a vector, and then the last of the tensors that come with the system.
    """

    name: str
    iterate: Callable[..., Tensor]
    rtol: float
    atol: float = 0.0
    maxiter: int | None = None
    restart: int = 20
    check: bool = True
    preconditioner: Program | None = None
    hermitian: Program | None = None  # a map that equals that of the system, and is quicker

    def solve(
        self, program: Program, closure: Sequence[Tensor], b: Tensor, start: Tensor
    ) -> Tensor:
        (x,) = run(_solve, (self, program), b, start, *closure)
        # The derivative is of another scale than `b`, so only a relative tolerance suits it.
        rtol = self.rtol or float(pb.finfo(b.dtype).eps) ** 0.5
        inverse = self._replace(rtol=rtol, atol=0.0)
        if self.iterate is iterate_cg:
            inverse = inverse._replace(hermitian=self.hermitian or program)
        elif self.preconditioner:
            inverse = inverse._replace(preconditioner=_transpose(self.preconditioner))
        return attach(self.name, _residual(program), inverse, x, [b, *closure])

    def __call__(self, program: Program, closure: Sequence[Tensor], b: Tensor) -> Tensor:
        return self.solve(program, closure, b, pb.zeros_like(b))


@memoize_on_program
def _residual(program: Program) -> Program:
    """`a(x) - b`, as a function of `x`, `b` and the closure."""
    types = [program.inputs[0], *program.inputs]
    return Program.build(types, lambda xs: [subtract(program.apply(xs[0], *xs[2:])[0], xs[1])])


@memoize_on_program
def _transpose(program: Program) -> Program:
    adjoint = linearize_adjoint(program)
    return Program.build(
        program.inputs, lambda xs: adjoint.apply(xs[0], zeros(*xs[0].type), *xs[1:])
    )


def _solve(method: Krylov, program: Program, b: Tensor, start: Tensor, *closure: Tensor) -> Tensor:
    def as_map(each: Program | None) -> Map:
        return bind(each, closure[len(closure) + 1 - len(each.inputs) :]) if each else lambda v: v

    largest = pb.max(pb.concat([abs(pb.ravel(b)), pb.zeros(1, b.real.dtype)]))
    scale = pb.where(largest > 0, largest, 1)  # or the squares might leave the range of the type
    b, start = b / scale, pb.where(largest > 0, start / scale, 0)
    goal, a = pb.maximum(method.rtol * norm(b), method.atol / scale), as_map(program)
    limit = 10 * b.size + 10 if method.maxiter is None else method.maxiter
    maps = as_map(method.hermitian or program), as_map(method.preconditioner)
    x = method.iterate(*maps, b, start, goal, limit, method.restart)
    # A method's own residual drifts from the true one, which alone shows that `a` was suitable.
    size = norm(r := b - a(x))
    floor = ROUNDINGS * pb.finfo(b.dtype).eps * ratio(norm(a(r)), size) * norm(x)
    is_finite = pb.isfinite(largest)
    success = (size <= 1.1 * goal + pb.minimum(floor, 0.01 * norm(b))) | ~is_finite
    advice = " It needs a Hermitian positive definite matrix." * (method.iterate is iterate_cg)
    problem = (
        f"{method.name}: did not converge.{advice} Raise maxiter or rtol, give a preconditioner "
        "M, or pass check=False to get NaN"
    )
    x = pb.where(is_finite, x * scale, np.nan)
    return settle(success, x, method.check, problem, np.linalg.LinAlgError)
