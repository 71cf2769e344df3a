"""Ordinary programs that no microkernel serves. They measure the compiler's general mechanisms."""

from typing import Any

from workloads import ALL, AUTODIFF, Job, Size, labels, normal, on_normals, workload


@workload("ordinary", ALL)
def scatter_add(lib: Any, n: Size) -> Job:
    rows = n(100_000)
    return lib.jit(lib.index_add), lambda: (
        lib.array(normal(rows, 64)),
        labels(lib, rows, rows),
        lib.array(normal(rows, 64)),
    )


@workload("ordinary")
def embedding_grad(lib: Any, n: Size) -> Job:
    def loss(table: Any, tokens: Any, weights: Any) -> Any:
        return lib.xp.sum(lib.embed(table, tokens) * weights)

    rows = n(100_000)
    return lib.jit(lib.plain_grad(loss)), lambda: (
        lib.array(normal(rows, 64)),
        labels(lib, rows, rows),
        lib.array(normal(rows, 64)),
    )


@workload("ordinary", ALL)
def roll_stencil(lib: Any, n: Size) -> Job:
    def laplacian(u: Any) -> Any:
        return sum(lib.xp.roll(u, by, axis) for axis in (0, 1) for by in (1, -1)) - 4 * u

    return on_normals(lib, laplacian, (n(1024), n(1024)))


@workload("ordinary", ALL)
def reflect_pad(lib: Any, n: Size) -> Job:
    return on_normals(lib, lambda x: lib.reflect(x, 3), (8, 16, n(128), n(128)))


@workload("ordinary", ALL)
def stack_last(lib: Any, n: Size) -> Job:
    return on_normals(lib, lambda *xs: lib.xp.stack(xs, -1), *[(n(512), n(512))] * 3)


@workload("ordinary", AUTODIFF)
def diff_grad(lib: Any, n: Size) -> Job:
    def energy(x: Any) -> Any:
        return sum(lib.xp.sum(lib.diff(x, axis) ** 2) for axis in range(3))

    return on_normals(lib, lib.plain_grad(energy), (n(160), n(160), n(160)))


@workload("ordinary", ALL)
def broadcast_matmul(lib: Any, n: Size) -> Job:
    def product(a: Any, b: Any) -> Any:
        return lib.xp.sum(a[:, :, None] * b, 1)

    return on_normals(lib, product, (n(256), n(256)), (n(256), n(256)))


@workload("ordinary", ("torch", "numpy"))  # JAX compiles for minutes
def stack_many(lib: Any, n: Size) -> Job:
    def images() -> tuple[Any, ...]:
        return ([lib.array(image) for image in normal(n(20_000), 28, 28)],)

    return lib.xp.stack, images


def _custom(lib: Any, arrays: Any, point: Any, axes: int, *shapes: tuple[int, ...]) -> Job:
    """pullback runs a kernel over the first `axes`, and the peers the same with array functions."""
    if not hasattr(lib.xp, "kernel"):
        return on_normals(lib, arrays, *shapes)
    kernel, grid = lib.xp.kernel(point), shapes[0][:axes]
    return on_normals(lib, lambda *xs: kernel(*xs, grid=grid, out=lib.xp.Spec(grid)), *shapes)


@workload("ordinary", ALL)
def kernel_elementwise(lib: Any, n: Size) -> Job:
    def point(i: Any, x: Any, y: Any, out: Any) -> None:
        out[i] = lib.xp.exp(-x[i] * x[i]) * y[i] + 1

    return _custom(lib, lambda x, y: lib.xp.exp(-x * x) * y + 1, point, 1, *[(n(1 << 20),)] * 2)


@workload("ordinary", ALL)
def kernel_stencil(lib: Any, n: Size) -> Job:
    def point(i: Any, j: Any, u: Any, out: Any) -> None:
        rows, columns = u.shape
        around = u[i - 1, j] + u[(i + 1) % rows, j] + u[i, j - 1] + u[i, (j + 1) % columns]
        out[i, j] = around - 4 * u[i, j]

    def laplacian(u: Any) -> Any:
        return sum(lib.xp.roll(u, by, axis) for axis in (0, 1) for by in (1, -1)) - 4 * u

    return _custom(lib, laplacian, point, 2, (n(1024), n(1024)))


@workload("ordinary", ALL)
def kernel_row_norms(lib: Any, n: Size) -> Job:
    def point(i: Any, x: Any, out: Any) -> None:
        kernel = lib.xp.kernel
        out[i] = lib.xp.sqrt(kernel.sum(x[i, j] ** 2 for j in kernel.range(x.shape[1])))

    def norms(x: Any) -> Any:
        return lib.xp.sqrt(lib.xp.sum(x * x, 1))

    return _custom(lib, norms, point, 1, (n(4096), n(512)))
