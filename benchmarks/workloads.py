"""The workloads, each written once against an adapter from libraries.py.

A workload returns the function to time and a maker of its arguments. `n` maps each
nominal size to the size in use, so that a run can move off the round numbers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

Fn = Callable[..., Any]
Size = Callable[[int], int]
Job = tuple[Fn, Callable[[], tuple[Any, ...]]]

rng = np.random.default_rng(0)
AUTODIFF = ("jax", "torch", "torch.compile")
ALL = (*AUTODIFF, "numpy")


@dataclass(frozen=True)
class Workload:
    group: str
    peers: tuple[str, ...]
    build: Callable[[Any, Size], Job]


WORKLOADS: dict[str, Workload] = {}


def workload(group: str, peers: tuple[str, ...] = AUTODIFF) -> Callable[[Fn], Fn]:
    def register(build: Fn) -> Fn:
        WORKLOADS[build.__name__] = Workload(group, peers, build)
        return build

    return register


def normal(*shape: int, dtype: Any = np.float32, scale: float = 1.0) -> np.ndarray:
    values = rng.standard_normal(shape)
    if np.issubdtype(dtype, np.complexfloating):
        values = values + 1j * rng.standard_normal(shape)
    return (values * scale).astype(dtype)


def weight(fan_in: int, fan_out: int) -> np.ndarray:
    return normal(fan_in, fan_out, scale=fan_in**-0.5)


def on_normals(lib: Any, f: Fn, *shapes: tuple[int, ...], dtype: Any = np.float32) -> Job:
    return lib.jit(f), lambda: tuple(lib.array(normal(*s, dtype=dtype)) for s in shapes)


# fusion: bound by memory or by special functions


@workload("fusion")
def gelu_chain(lib: Any, n: Size) -> Job:
    row = (n(1024),)
    return on_normals(lib, lambda x, a, b: lib.gelu(x * a + b) * x, (n(2048), *row), row, row)


@workload("fusion")
def softmax(lib: Any, n: Size) -> Job:
    return on_normals(lib, lambda x: lib.softmax(x), (n(2048), n(1024)))


@workload("fusion")
def layer_norm_grad(lib: Any, n: Size) -> Job:
    def loss(x: Any, w: Any, b: Any) -> Any:
        return lib.xp.sum(lib.layer_norm(x, w, b) ** 2)

    row = (n(768),)
    return on_normals(lib, lib.plain_grad(loss), (n(2048), *row), row, row)


@workload("fusion", ALL)
def column_variance(lib: Any, n: Size) -> Job:
    return on_normals(lib, lambda x: lib.xp.var(x, axis=0), (n(4096), n(1024)))


@workload("fusion", ALL)
def permute(lib: Any, n: Size) -> Job:
    def shuffled(x: Any) -> Any:
        return lib.xp.reshape(lib.xp.permute_dims(x, (4, 1, 5, 0, 3, 2)), (-1,))

    return on_normals(lib, shuffled, (n(16), 8, n(16), 8, 8, n(16)), dtype=np.float64)


@workload("fusion", ALL)
def pairwise_forces(lib: Any, n: Size) -> Job:
    def forces(p: Any) -> Any:
        d = p[:, None, :] - p[None, :, :]
        r2 = lib.xp.sum(d * d, axis=-1, keepdims=True) + 0.01
        return lib.xp.sum(d / (r2 * lib.xp.sqrt(r2)), axis=1)

    return on_normals(lib, forces, (n(1024), 3))


# matmul: bound by arithmetic


def product(lib: Any, left: tuple[int, ...], right: tuple[int, ...], dtype: Any) -> Job:
    return on_normals(lib, lambda a, b: a @ b, left, right, dtype=dtype)


@workload("matmul", ("jax", "torch", "numpy"))
def matmul_f32(lib: Any, n: Size) -> Job:
    return product(lib, (n(1024), n(1024)), (n(1024), n(1024)), np.float32)


@workload("matmul", ("jax", "torch", "numpy"))
def matmul_f64(lib: Any, n: Size) -> Job:
    return product(lib, (n(768), n(768)), (n(768), n(768)), np.float64)


@workload("matmul", ("jax", "torch", "numpy"))
def matmul_c128(lib: Any, n: Size) -> Job:
    return product(lib, (n(384), n(384)), (n(384), n(384)), np.complex128)


@workload("matmul", ("jax", "torch", "numpy"))
def matmul_skinny(lib: Any, n: Size) -> Job:
    return product(lib, (n(8), n(768)), (n(768), n(3072)), np.float32)


@workload("matmul", ("jax", "torch", "numpy"))
def matmul_batched(lib: Any, n: Size) -> Job:
    shape = (n(1024), n(16), n(16))
    return product(lib, shape, shape, np.float32)


@workload("matmul", ("jax", "torch"))
def attention(lib: Any, n: Size) -> Job:
    shape = (2, 8, n(512), 64)
    return on_normals(lib, lambda q, k, v: lib.attention(q, k, v), shape, shape, shape)


# training: one whole step with Adam


def mlp(lib: Any, widths: list[int]) -> tuple[Fn, list[Any]]:
    def loss(params: list[Any], x: Any, labels: Any) -> Any:
        *hidden, last = zip(params[::2], params[1::2], strict=True)
        for w, b in hidden:
            x = lib.relu(x @ w + b)
        return lib.cross_entropy(x @ last[0] + last[1], labels)

    sizes = pairwise(widths)
    return loss, [lib.array(p) for a, b in sizes for p in (weight(a, b), normal(b, scale=0.1))]


def transformer(lib: Any, layers: int, width: int, vocabulary: int) -> tuple[Fn, list[Any]]:
    xp, heads = lib.xp, 4

    def loss(params: list[Any], tokens: Any, targets: Any) -> Any:
        (batch, length), x = tokens.shape, params[0][tokens]
        for at in range(2, len(params), 8):
            g1, b1, qkv, out, g2, b2, up, down = params[at : at + 8]
            h = xp.reshape(lib.layer_norm(x, g1, b1) @ qkv, (batch, length, 3, heads, -1))
            h = xp.permute_dims(h, (2, 0, 3, 1, 4))
            h = xp.permute_dims(lib.attention(h[0], h[1], h[2]), (0, 2, 1, 3))
            x = x + xp.reshape(h, x.shape) @ out
            x = x + lib.gelu(lib.layer_norm(x, g2, b2) @ up) @ down
        logits = xp.reshape(x, (-1, width)) @ params[1]
        return lib.cross_entropy(logits, xp.reshape(targets, (-1,)))

    params = [normal(vocabulary, width), weight(width, vocabulary)]
    for _ in range(layers):
        for first, second in ((3 * width, width), (4 * width, 4 * width)):
            params += [np.ones(width, np.float32), np.zeros(width, np.float32)]
            params += [weight(width, first), weight(second, width)]
    return loss, [lib.array(p) for p in params]


def labels(lib: Any, classes: int, *shape: int) -> Any:
    return lib.array(rng.integers(0, classes, shape))


@workload("training")
def mlp_step(lib: Any, n: Size) -> Job:
    step = lib.trainer(*mlp(lib, [784, n(256), n(128), 10]))
    return step, lambda: (lib.array(normal(n(128), 784)), labels(lib, 10, n(128)))


@workload("training")
def cnn_step(lib: Any, n: Size) -> Job:
    def loss(params: list[Any], x: Any, y: Any) -> Any:
        for kernel in params[:2]:
            x = lib.pool(lib.relu(lib.conv(x, kernel)))
        return lib.cross_entropy(lib.xp.reshape(x, (x.shape[0], -1)) @ params[2], y)

    kernels = [normal(n(32), 1, 3, 3, scale=0.3), normal(n(64), n(32), 3, 3, scale=0.05)]
    step = lib.trainer(loss, [*map(lib.images, kernels), lib.array(weight(n(64) * 49, 10))])
    return step, lambda: (lib.images(normal(n(64), 1, 28, 28)), labels(lib, 10, n(64)))


@workload("training")
def transformer_step(lib: Any, n: Size) -> Job:
    step = lib.trainer(*transformer(lib, layers=4, width=4 * n(48), vocabulary=512))
    return step, lambda: (labels(lib, 512, 8, n(128)), labels(lib, 512, 8, n(128)))


# science: nested transforms, loops, complex numbers, many small tensors


@workload("science")
def per_example_grads(lib: Any, n: Size) -> Job:
    loss, params = mlp(lib, [n(64), n(64), n(64), 10])

    def norm(x: Any, y: Any) -> Any:
        return sum(lib.xp.sum(g * g) for g in lib.grad(loss)(params, x[None], y[None]))

    return lib.jit(lib.vmap(norm)), lambda: (
        lib.array(normal(n(256), n(64))),
        labels(lib, 10, n(256)),
    )


@workload("science")
def hessian_vector(lib: Any, n: Size) -> Job:
    def energy(p: Any) -> Any:
        d = p[:, None, :] - p[None, :, :]
        return lib.xp.sum(lib.xp.exp(-lib.xp.sum(d * d, axis=-1)))

    def hvp(p: Any, v: Any) -> Any:
        return lib.jvp(lib.grad(energy), (p,), (v,))[1]

    return on_normals(lib, hvp, (n(384), 3), (n(384), 3), dtype=np.float64)


@workload("science", ("jax", "torch"))
def ode_grad(lib: Any, n: Size) -> Job:
    def end(w: Any, y: Any, drive: Any) -> Any:
        def runge_kutta(y: Any, u: Any) -> tuple[Any, None]:
            def slope(y: Any) -> Any:
                return lib.xp.tanh(w @ y + u) - y

            k1 = slope(y)
            k2 = slope(y + 0.005 * k1)
            k3 = slope(y + 0.005 * k2)
            return y + 0.01 / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + 0.01 * k3)), None

        return lib.xp.sum(lib.scan(runge_kutta, y, drive)[0] ** 2)

    shapes = (n(8), n(8)), (n(8),), (n(1000), n(8))
    return on_normals(lib, lib.plain_grad(end), *shapes, dtype=np.float64)


@workload("science", ("jax", "torch"))
def circuit_grad(lib: Any, n: Size) -> Job:
    xp, qubits, layers = lib.xp, 10, n(4)
    identity = lib.array(np.eye(2, dtype=np.complex128))
    turn = lib.array(np.array([[0, -1j], [-1j, 0]]))
    phases = lib.array(np.exp(1j * normal(2**qubits, dtype=np.float64)))
    energies = lib.array(normal(2**qubits, dtype=np.float64))

    def energy(angles: Any, state: Any) -> Any:
        state = state * phases
        for layer in range(layers):
            for q in range(qubits):
                gate = xp.cos(angles[layer, q]) * identity + xp.sin(angles[layer, q]) * turn
                state = lib.einsum("ij,ajb->aib", gate, xp.reshape(state, (2**q, 2, -1)))
            state = xp.reshape(state, (-1,)) * phases
        return xp.sum(xp.real(xp.conj(state) * state) * energies)

    shapes = (layers, qubits), (2**qubits,)
    return on_normals(lib, lib.plain_grad(energy), *shapes, dtype=np.float64)


@workload("science", ("jax", "torch", "numpy"))
def mps_norm(lib: Any, n: Size) -> Job:
    xp, bond = lib.xp, n(24)

    def norm(env: Any, *sites: Any) -> Any:
        for site in sites:
            half = xp.reshape(env @ xp.reshape(site, (bond, -1)), (-1, bond))
            env = xp.conj(xp.reshape(site, (-1, bond))).mT @ half / (4 * bond)
        return env

    return on_normals(lib, norm, (bond, bond), *[(bond, 2, bond)] * 50, dtype=np.complex128)


# dynamic: shapes that change as the job runs; judged on the first call, compiling included


@workload("dynamic")
def ragged_training(lib: Any, n: Size) -> Job:
    step = lib.trainer(*transformer(lib, layers=2, width=4 * n(32), vocabulary=256))

    def epoch(*batches: Any) -> Any:
        return [step(tokens, tokens) for tokens in batches][-1]

    lengths = np.tile(rng.permutation(np.arange(n(64), n(64) + 40)), 10)
    return epoch, lambda: tuple(labels(lib, 256, 8, int(length)) for length in lengths)


@workload("dynamic", ("torch", "numpy"))  # JAX recompiles for minutes
def adaptive_mps(lib: Any, n: Size) -> Job:
    xp, length, largest = lib.xp, 20, n(48)
    h = normal(4, 4, dtype=np.complex128)
    levels, basis = np.linalg.eigh(h + h.conj().T)
    gate = lib.array((basis * np.exp(-0.1j * levels)) @ basis.conj().T)

    @lib.jit
    def split(left: Any, right: Any) -> Any:
        a, b, c = left.shape[0], left.shape[2], right.shape[2]
        pair = xp.reshape(left, (-1, b)) @ xp.reshape(right, (b, -1))
        pair = gate @ xp.reshape(pair, (a, 4, c))
        return xp.linalg.svd(xp.reshape(pair, (2 * a, 2 * c)), full_matrices=False)

    def evolve(*start: Any) -> Any:
        sites = list(start)
        for _ in range(40):
            for i in range(length - 1):
                u, s, vh = split(sites[i], sites[i + 1])
                rank = min(int(xp.sum(s > 1e-7 * s[0])), largest)
                sites[i] = xp.reshape(u[:, :rank], (-1, 2, rank))
                sites[i + 1] = xp.reshape(s[:rank, None] / s[0] * vh[:rank, :], (rank, 2, -1))
                if i == length // 2:
                    spectrum = s[:2] / s[0]
            sites = [xp.permute_dims(site, (2, 1, 0)) for site in reversed(sites)]
        return spectrum

    return evolve, lambda: tuple(
        lib.array(normal(1, 2, 1, dtype=np.complex128)) for _ in range(length)
    )


# overhead: what a call costs when there is almost no work


@workload("overhead", ("jax", "torch"))
def tiny_jit_call(lib: Any, n: Size) -> Job:
    return on_normals(lib, lambda a, b: lib.xp.tanh(a * b + a), (n(16),), (n(16),))


@workload("overhead", ("jax", "torch"))
def tiny_eager_grad(lib: Any, n: Size) -> Job:
    def chain(x: Any) -> Any:
        for _ in range(20):
            x = lib.xp.sin(x) * 0.9 + x
        return lib.xp.sum(x)

    return lib.plain_grad(chain), lambda: (lib.array(normal(n(16))),)
