"""Recurrent layers."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import pullback as pb
from pullback import nn
from pullback._tensor.tensor import Tensor
from pullback.onnx._agreement import fitted
from pullback.onnx._operators.elementwise import wide
from pullback.onnx._registry import Flag, lowers

Direction = Literal["forward", "reverse", "bidirectional"]
Activations = Literal[
    "Relu", "Tanh", "Sigmoid", "Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh",
    "HardSigmoid", "Elu", "Softsign", "Softplus",
]  # fmt: skip

# Each function, and the defaults of the alpha and beta that it takes.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "Relu": (nn.relu,),
    "Tanh": (pb.tanh,),
    "Sigmoid": (nn.sigmoid,),
    "Softsign": (nn.softsign,),
    "Softplus": (nn.softplus,),
    "LeakyRelu": (nn.leaky_relu, 0.01),
    "Elu": (nn.elu, 1.0),
    "ThresholdedRelu": (lambda x, a: pb.where(x >= a, x, 0), 1.0),
    "Affine": (lambda x, a, b: a * x + b, 1.0, 0.0),
    "ScaledTanh": (lambda x, a, b: a * pb.tanh(b * x), 1.0, 1.0),
    "HardSigmoid": (lambda x, a, b: nn.hardtanh(a * x + b, 0, 1), 0.2, 0.5),
}


def _activation(name: str, supplies: list[Iterator[float]]) -> Callable[[Tensor], Tensor]:
    f, *defaults = _FUNCTIONS[name]
    settings = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
    return lambda x: f(x, *settings)


class _Cell:
    """One direction of a layer. A step takes the state, and the input times its weights."""

    def __init__(
        self,
        r: Tensor,
        bias: Tensor,
        peepholes: Any,
        fs: Any,
        clip: Any,
        variant: int,
        rounded: Any,
    ) -> None:
        self.r, self.bias, self.peepholes, self.variant = r, bias, peepholes, variant
        self.fs, self.clip, self.rounded = fs, clip, rounded

    def gate(self, which: int, x: Tensor) -> Any:
        return self.fs[which](x if self.clip is None else nn.hardtanh(x, -self.clip, self.clip))

    def rnn(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self.gate(0, x + nn.linear(h, self.r, self.bias))]

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        both = 2 * h.shape[1]
        gates = self.gate(0, x[:, :both] + nn.linear(h, self.r[:both], self.bias[:both]))
        (update, reset), rest = pb.split(gates, 2, axis=1), (self.r[both:], self.bias[both:])
        old = reset * nn.linear(h, *rest) if self.variant else nn.linear(reset * h, *rest)
        return [(1 - update) * self.gate(1, x[:, both:] + old) + update * h]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        i, o, f, new = pb.split(x + nn.linear(self.rounded(h), self.r, self.bias), 4, axis=1)
        if self.peepholes is not None:
            to_input, to_output, to_forget = pb.split(self.peepholes, 3)
            i, f = i + to_input * c, f + to_forget * c
        i = self.gate(0, i)
        c = (1 - i if self.variant else self.gate(0, f)) * c + i * self.gate(1, new)
        o = o if self.peepholes is None else o + to_output * c
        return [self.gate(0, o) * self.fs[2](c), c]


def _swept(step: Any, x: Tensor, state: list[Tensor], lengths: Any, reverse: bool) -> Any:
    """Past the end of a sequence, the state stays and the output is zero."""

    def advance(state: list[Tensor], given: Any) -> Any:
        new = step(given[0], *state)
        if lengths is None:
            return new, new[0]
        is_live = (given[1] < lengths)[:, None]
        kept = [pb.where(is_live, a, b) for a, b in zip(new, state, strict=True)]
        return kept, pb.where(is_live, new[0], 0)

    state, y = pb.scan(advance, state, (x, pb.arange(x.shape[0])), reverse=reverse)
    return y, *(s if lengths is None else pb.where(lengths[:, None] > 0, s, 0) for s in state)


def make_recurrence(
    kind: str, usual: list[str], rounded: Callable[[Tensor], Tensor] = wide
) -> Callable[..., tuple[Tensor, ...]]:
    """`rounded` is applied to the input, and to an LSTM's state, before their products."""

    def lowering(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None = None,
        lengths: Tensor | None = None,
        h: Tensor | None = None,
        c: Tensor | None = None,
        peepholes: Tensor | None = None,
        *,
        direction: Direction,
        activation_alpha: Any = (),
        activation_beta: Any = (),
        activations: Activations | None = None,
        clip: float | None = None,
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: Flag = 0,
        linear_before_reset: int = 0,
    ) -> tuple[Tensor, ...]:
        ways, size = 1 + (direction == "bidirectional"), r.shape[2]
        if r.shape[0] != ways or hidden_size not in (None, size):
            raise ValueError(f"the weights {r.shape} do not fit hidden_size and direction")
        if layout:
            x, h, c = (y if y is None else pb.swapaxes(y, 0, 1) for y in (x, h, c))  # type: ignore[assignment]
        supplies, found = [iter(activation_alpha), iter(activation_beta)], []
        fs = [_activation(name, supplies) for name in activations or usual * ways]
        for way in range(ways):
            outer, inner = pb.split(pb.zeros(2 * r.shape[1]) if b is None else wide(b[way]), 2)
            own = None if peepholes is None else peepholes[way]
            variant = input_forget or linear_before_reset
            cell = _Cell(r[way], inner, own, fs[way * len(usual) :], clip, variant, rounded)
            steps = nn.linear(rounded(x), w[way], outer)
            zeros = pb.zeros((x.shape[1], size), steps.dtype)
            state = [zeros if s is None else zeros + fitted(s[way], zeros.shape) for s in (h, c)]
            is_reversed = way == 1 or direction == "reverse"
            state = state if kind == "lstm" else state[:1]
            found.append(_swept(getattr(cell, kind), steps, state, lengths, is_reversed))
        y, *last = (pb.astype(pb.stack(parts), x.dtype) for parts in zip(*found, strict=True))
        if layout:
            return pb.transpose(y, (2, 1, 0, 3)), *(pb.swapaxes(s, 0, 1) for s in last)
        return pb.swapaxes(y, 0, 1), *last

    return lowering


lowers("RNN")(make_recurrence("rnn", ["Tanh"]))
lowers("GRU")(make_recurrence("gru", ["Sigmoid", "Tanh"]))
lowers("LSTM")(make_recurrence("lstm", ["Sigmoid", "Tanh", "Tanh"]))
