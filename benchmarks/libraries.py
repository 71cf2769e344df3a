"""One adapter per library, each in that library's fastest ordinary idiom.

Each takes pullback's name for a device. No peer has WebGPU, so for that they stay on the processor.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

Fn = Callable[..., Any]
LEARNING_RATE = 1e-3


def _reflect(xp: Any, images: Any, width: int) -> Any:
    return xp.pad(images, [(0, 0), (0, 0), (width, width), (width, width)], mode="reflect")


def _then(start: Fn, finish: Fn) -> Fn:
    """A GPU's work is only queued when the call that asks for it returns."""
    return lambda x: (start(x), finish())[0]


class Pullback:
    def __init__(self, device: str = "cpu") -> None:
        import pullback as pb

        pb.config(device=device)
        self.xp = pb
        self.array = self.images = pb.asarray
        self.wait, self.einsum, self.scan = pb.realize, pb.einsum, pb.scan
        self.jit, self.grad, self.vmap, self.jvp = pb.jit, pb.grad, pb.vmap, pb.jvp
        self.plain_grad = pb.grad
        self.relu, self.softmax = pb.nn.relu, partial(pb.nn.softmax, axis=-1)
        self.gelu = partial(pb.nn.gelu, approximate="tanh")
        self.layer_norm = lambda x, w, b: pb.nn.layer_norm(x, w.shape, w, b)
        self.cross_entropy = pb.nn.cross_entropy
        self.attention = partial(pb.nn.scaled_dot_product_attention, is_causal=True)
        self.conv = partial(pb.nn.conv2d, padding=1)
        self.pool = partial(pb.nn.max_pool2d, kernel_size=2)
        self.index_add = lambda x, rows, new: x.at[rows].add(new)
        self.embed = lambda table, rows: pb.nn.embedding(rows, table)
        self.reflect, self.diff = partial(_reflect, pb), lambda x, axis: pb.diff(x, axis=axis)
        if device != "cpu":
            from pullback._runtime.execute import gpu

            self.wait = _then(pb.realize, gpu(device).wait)

    def trainer(self, loss: Fn, params: list[Any]) -> Fn:
        pb = self.xp
        optimizer = pb.optim.Adam(params, lr=LEARNING_RATE)

        @pb.jit
        def step(*batch: Any) -> Any:
            value, grads = pb.value_and_grad(loss)(params, *batch)
            optimizer.step(grads)
            return value

        return lambda *batch: pb.realize((step(*batch), params))[0]


class Jax:
    def __init__(self, device: str = "cpu") -> None:
        import jax
        import jax.numpy as jnp
        from jax import lax

        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_platforms", "cuda,cpu" if device == "cuda" else "cpu")
        jax.devices("cuda" if device == "cuda" else "cpu")  # or it would quietly use the processor
        self.jax, self.xp = jax, jnp
        self.array = self.images = jnp.asarray
        self.wait, self.einsum, self.scan = jax.block_until_ready, jnp.einsum, lax.scan
        self.jit, self.grad, self.vmap, self.jvp = jax.jit, jax.grad, jax.vmap, jax.jvp
        self.plain_grad = jax.grad
        self.relu, self.softmax, self.gelu = jax.nn.relu, jax.nn.softmax, jax.nn.gelu
        self.layer_norm = lambda x, w, b: jax.nn.standardize(x, epsilon=1e-5) * w + b
        self.conv = lambda x, w: lax.conv(x, w, (1, 1), "SAME")
        self.index_add = lambda x, rows, new: x.at[rows].add(new)
        self.embed = lambda table, rows: table[rows]
        self.reflect, self.diff = partial(_reflect, jnp), lambda x, axis: jnp.diff(x, axis=axis)

    def attention(self, q: Any, k: Any, v: Any) -> Any:
        scores = q @ k.mT * q.shape[-1] ** -0.5
        visible = self.xp.tri(q.shape[-2], dtype=bool)
        return self.softmax(self.xp.where(visible, scores, -np.inf)) @ v

    def pool(self, x: Any) -> Any:
        n, c, h, w = x.shape
        return x.reshape(n, c, h // 2, 2, w // 2, 2).max((3, 5))

    def cross_entropy(self, logits: Any, labels: Any) -> Any:
        log_p = self.jax.nn.log_softmax(logits)
        return -self.xp.take_along_axis(log_p, labels[:, None], axis=1).mean()

    def trainer(self, loss: Fn, params: list[Any]) -> Fn:
        jax, jnp, each = self.jax, self.xp, self.jax.tree.map

        @partial(jax.jit, donate_argnums=0)
        def adam(state: Any, *batch: Any) -> Any:
            params, mean, square, t = state
            value, grads = jax.value_and_grad(loss)(params, *batch)
            t = t + 1
            mean = each(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
            square = each(lambda s, g: 0.999 * s + 0.001 * g * g, square, grads)
            rate, scale = LEARNING_RATE / (1 - 0.9**t), 1 / (1 - 0.999**t)
            params = each(
                lambda p, m, s: p - rate * m / (jnp.sqrt(s * scale) + 1e-8), params, mean, square
            )
            return (params, mean, square, t), value

        state = (params, each(jnp.zeros_like, params), each(jnp.zeros_like, params), jnp.float32(0))

        def step(*batch: Any) -> Any:
            nonlocal state
            state, value = jax.block_until_ready(adam(state, *batch))
            return value

        return step


class Torch:
    def __init__(self, device: str = "cpu") -> None:
        import torch
        import torch.nn.functional as f

        self.torch, self.xp = torch, _TorchNamespace(torch)
        self.array, self.einsum, self.wait = torch.from_numpy, torch.einsum, lambda x: x
        self.images = lambda x: self.array(x).contiguous(memory_format=torch.channels_last)
        if device == "cuda":
            self.array = lambda x: torch.from_numpy(x).cuda()
            self.wait = _then(self.wait, torch.cuda.synchronize)
        self.grad, self.vmap, self.jvp = torch.func.grad, torch.func.vmap, torch.func.jvp
        self.relu, self.softmax = f.relu, partial(f.softmax, dim=-1)
        self.gelu = partial(f.gelu, approximate="tanh")
        self.layer_norm = lambda x, w, b: f.layer_norm(x, w.shape, w, b)
        self.attention = partial(f.scaled_dot_product_attention, is_causal=True)
        self.conv = partial(f.conv2d, padding=1)
        self.pool = partial(f.max_pool2d, kernel_size=2)
        self.cross_entropy = f.cross_entropy
        self.index_add = lambda x, rows, new: x.index_add(0, rows, new)
        self.embed = lambda table, rows: f.embedding(rows, table)
        self.reflect = lambda x, width: f.pad(x, [width] * 4, mode="reflect")
        self.diff = lambda x, axis: torch.diff(x, dim=axis)

    def jit(self, f: Fn) -> Fn:
        return f

    def plain_grad(self, f: Fn) -> Fn:
        """The tape is faster than torch.func where nothing is nested."""

        def gradient(x: Any, *rest: Any) -> Any:
            x = x.detach().requires_grad_()
            return self.torch.autograd.grad(f(x, *rest), x)[0]

        return gradient

    def scan(self, f: Fn, carry: Any, xs: Any) -> tuple[Any, None]:
        for x in xs:
            carry, _ = f(carry, x)
        return carry, None

    def trainer(self, loss: Fn, params: list[Any]) -> Fn:
        params = [p.requires_grad_() for p in params]
        optimizer = self.torch.optim.Adam(params, lr=LEARNING_RATE, fused=True)
        loss = self.jit(loss)

        def step(*batch: Any) -> Any:
            optimizer.zero_grad()
            value = loss(params, *batch)
            value.backward()
            optimizer.step()
            return value.detach()

        return step


class TorchCompile(Torch):
    def __init__(self, device: str = "cpu") -> None:
        super().__init__(device)
        self.plain_grad = self.grad

    def jit(self, f: Fn) -> Fn:
        return self.torch.compile(f)


class _TorchNamespace:
    """torch under the few Array API names that it spells differently."""

    def __init__(self, torch: Any) -> None:
        self.__dict__.update(vars(torch))
        self.permute_dims = torch.permute
        self.var = partial(torch.var, correction=0)


class Numpy:
    """No derivatives and no layers: it runs the workloads that need neither."""

    def __init__(self, device: str = "cpu") -> None:
        self.xp, self.array = np, np.asarray
        self.einsum = np.einsum
        self.wait = self.jit = lambda x: x
        self.reflect = partial(_reflect, np)

    def index_add(self, x: Any, rows: Any, new: Any) -> Any:
        np.add.at(x := x.copy(), rows, new)
        return x


LIBRARIES: dict[str, Callable[..., Any]] = {
    "pullback": Pullback,
    "jax": Jax,
    "torch": Torch,
    "torch.compile": TorchCompile,
    "numpy": Numpy,
}
