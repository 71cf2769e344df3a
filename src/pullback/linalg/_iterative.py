"""Solvers that need only products with a matrix, which may be dense, sparse or a function."""

import operator
from collections.abc import Callable
from typing import Any

import pullback as pb
from pullback._array.arguments import check_choice
from pullback._ir.program import Program
from pullback._solvers import krylov, lanczos
from pullback._solvers.pure import convert
from pullback._solvers.settings import check_count, check_tolerance, floating
from pullback._tensor.tensor import Tensor
from pullback.linalg._spectral import EighResult


def _as_operator(name: str, a: Any) -> Any:
    """A function, or a square matrix of ours."""
    if callable(a) and not hasattr(a, "shape"):
        return a
    if hasattr(a, "matvec"):
        raise TypeError(f"{name}: SciPy's LinearOperator cannot be traced; pass its function")
    a = pb.sparse.asarray(a) if hasattr(a, "tocsr") else pb.asarray(a)
    if len(a.shape) != 2 or a.shape[0] != a.shape[1]:
        raise ValueError(f"{name}: needs one square matrix, not {a.shape}; use vmap for a stack")
    return a


def _convert(name: str, operators: list[Any], like: Tensor) -> tuple[list[Program], list[Tensor]]:
    """A program for each, which takes a vector and the tensors that any of them closes over."""
    for a in operators:
        if hasattr(a, "shape") and a.shape[1:] != like.shape[:1]:
            raise ValueError(f"{name}: the sizes differ: {a.shape} and {like.shape}")

    def apply_all(x: Tensor) -> list[Tensor]:
        images = [pb.asarray(a @ x if hasattr(a, "shape") else a(x.copy())) for a in operators]
        if wrong := [y.shape for y in images if y.shape != x.shape]:
            raise ValueError(f"{name}: the function maps the shape {x.shape} to {wrong[0]}")
        return [pb.astype(y, pb.result_type(x, *images)) for y in images]

    whole, closure = convert(name, apply_all, like)
    if whole.results[0][1] is not like.dtype:
        return _convert(name, operators, pb.astype(like, whole.results[0][1]))
    return [whole.select_output(at) for at in range(len(operators))], closure


def _solve(
    name: str, iterate: Callable[..., Tensor], a: Any, b: Any, x0: Any, m: Any, **settings: Any
) -> Tensor:
    for key in ("rtol", "atol"):
        settings[key] = check_tolerance(name, key, settings[key])
    settings["maxiter"] = check_count(name, "maxiter", settings["maxiter"])
    operators = [_as_operator(name, each) for each in (a, m) if each is not None]
    (program, *others), closure = _convert(name, operators, b := floating(name, b))
    b = pb.astype(b, program.results[0][1])
    start = pb.zeros_like(b) if x0 is None else pb.asarray(x0, b.dtype)
    if start.shape != b.shape:
        raise ValueError(f"{name}: x0 has the shape {start.shape}, but b has {b.shape}")
    method = krylov.Krylov(name, iterate, preconditioner=next(iter(others), None), **settings)
    return method.solve(program, closure, b, start)


def cg(
    a: Any,
    b: Any,
    /,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,  # noqa: N803
    check: bool = True,
) -> Tensor:
    """The `x` with `a @ x == b`, by conjugate gradients, for a Hermitian positive definite `a`.

    The derivative is that of the exact solution, and takes one more solve.

    Args:
        a: A dense or sparse matrix, or a linear function of tensors shaped like `b`.
        x0: The start. By default, zeros.
        rtol, atol: It ends when the residual's norm is at most `atol`, or `rtol` times that of `b`,
            or as small as rounding allows.
        maxiter: The most steps. By default, ten for each unknown.
        M: A preconditioner: an approximate inverse of `a`, in any of its forms.

    Returns:
        The solution alone, without SciPy's `info`.

    Raises:
        LinAlgError: If it does not converge. With `check=False` it gives NaN instead.

    >>> x = pb.linalg.cg(lambda v: 3 * v - pb.roll(v, 1) - pb.roll(v, -1), pb.ones(4))
    >>> pb.testing.assert_close(x, pb.ones(4))
    """
    settings = {"rtol": rtol, "atol": atol, "maxiter": maxiter, "check": bool(check)}
    return _solve("cg", krylov.iterate_cg, a, b, x0, M, **settings)


def bicgstab(
    a: Any,
    b: Any,
    /,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,  # noqa: N803
    check: bool = True,
) -> Tensor:
    """Like `cg`, for any invertible `a`. It needs less memory than `gmres`, and fails more often.

    >>> x = pb.linalg.bicgstab([[2.0, 1.0], [0.0, 4.0]], [4.0, 8.0])
    >>> pb.testing.assert_close(x, [1.0, 2.0])
    """
    settings = {"rtol": rtol, "atol": atol, "maxiter": maxiter, "check": bool(check)}
    return _solve("bicgstab", krylov.iterate_bicgstab, a, b, x0, M, **settings)


def gmres(
    a: Any,
    b: Any,
    /,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    restart: int | None = None,
    maxiter: int | None = None,
    M: Any = None,  # noqa: N803
    check: bool = True,
) -> Tensor:
    """Like `cg`, for any invertible `a`.

    Args:
        restart: How many vectors it keeps before it restarts. By default, 20.
        maxiter: The most restarts.

    >>> x = pb.linalg.gmres([[2.0, 1.0], [0.0, 4.0]], [4.0, 8.0])
    >>> pb.testing.assert_close(x, [1.0, 2.0])
    """
    settings = {"rtol": rtol, "atol": atol, "maxiter": maxiter, "check": bool(check)}
    width = check_count("gmres", "restart", restart) or 20
    return _solve("gmres", krylov.iterate_gmres, a, b, x0, M, restart=width, **settings)


def eigsh(
    a: Any,
    /,
    k: int = 6,
    *,
    which: str = "LM",
    v0: Any = None,
    ncv: int | None = None,
    maxiter: int | None = None,
    tol: float = 0.0,
    return_eigenvectors: bool = True,
    check: bool = True,
) -> Any:
    """`k` eigenvalues and eigenvectors of a Hermitian matrix, by the Lanczos method.

    The derivative of a vector takes a linear solve, and needs a gap between the last value taken
    and the next.

    Args:
        a: A dense or sparse matrix, or a linear function of vectors like `v0`.
        which: Those of the largest magnitude ("LM"), the largest ("LA") or the smallest ("SA").
        v0: The start. A function needs it, to show the length and dtype of a vector.
        ncv: How many vectors the search keeps.
        maxiter: The most restarts.
        tol: The relative residual at which it ends. 0 stands for rounding.

    Returns:
        The values in rising order, and with `return_eigenvectors`, their vectors as columns.

    Raises:
        LinAlgError: If it does not converge. With `check=False` it gives NaN instead.
        ValueError: Unless `k` is above 0, and below the length of a vector.

    >>> values, _ = pb.linalg.eigsh(lambda v: pb.arange(50.0) * v, 2, which="LA", v0=pb.ones(50))
    >>> pb.testing.assert_close(values, [48.0, 49.0])
    """
    check_choice("eigsh", "which", which, "LM", "LA", "SA")
    if not hasattr(a := _as_operator("eigsh", a), "shape") and v0 is None:
        raise TypeError("eigsh: a function needs v0, which shows the length and type of a vector")
    start = floating("eigsh", pb.zeros(a.shape[0], a.dtype) if v0 is None else v0)
    if start.ndim != 1 or not 0 < (k := operator.index(k)) < start.size:
        raise ValueError(
            f"eigsh: k={k} must be above 0 and below the length of a vector, {start.shape}; "
            "eigh finds all the values"
        )
    (program,), closure = _convert("eigsh", [a], start)
    width = max(check_count("eigsh", "ncv", ncv) or max(2 * k + 1, 20), k + 3)
    limit = check_count("eigsh", "maxiter", maxiter) or 10_000
    width = int(start.size) if start.size < width else width
    how = lanczos.Lanczos(k, which, width, limit, check_tolerance("eigsh", "tol", tol), bool(check))
    found = lanczos.find_eigenpairs(how, program, pb.astype(start, program.results[0][1]), closure)
    return EighResult(*found) if return_eigenvectors else found[0]
