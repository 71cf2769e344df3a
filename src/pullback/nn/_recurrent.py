"""Recurrent layers, which run as one `scan` for each layer and direction, and their cells."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import pullback as pb
from pullback._array.arguments import check_choice, require
from pullback._support.dtypes import accumulator_type
from pullback._tensor.tensor import Tensor
from pullback.nn._activations import relu, sigmoid
from pullback.nn._dropout import dropout
from pullback.nn._linear import linear, start_uniform
from pullback.nn._module import Module
from pullback.nn._operands import check_fraction, floats, integers, parameter

State = tuple[Tensor, ...]  # the output `h`, and for an LSTM its cell `c`
_NONLINEARITIES: dict[str, Callable[[Tensor], Tensor]] = {"tanh": pb.tanh, "relu": relu}
_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


class _Recurrent(Module):
    _gates: ClassVar[int]
    _has_cell: ClassVar[bool] = False
    proj_size = 0

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        if hidden_size < 1:
            raise ValueError(f"{type(self).__name__}: hidden_size must be positive: {hidden_size}")
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias

    def _next(self, given: Tensor, recalled: Tensor, state: State) -> State:
        """The next state, from the projections of the input and of `h`."""
        raise NotImplementedError

    def _add_weights(self, suffix: str, inputs: int, device: Any, dtype: Any) -> None:
        rows, projected = self._gates * self.hidden_size, self.proj_size
        bias = rows if self.bias else None
        last = (projected, self.hidden_size) if projected else None
        shapes = (rows, inputs), (rows, projected or self.hidden_size), bias, bias, last
        for name, shape in zip(_WEIGHTS, shapes, strict=True):
            if shape is not None:
                setattr(self, name + suffix, parameter(self, shape, device, dtype))

    def _iter_weights(self) -> Iterator[Tensor]:
        """The stored ones, and then those that a parametrisation computes."""
        yield from self.parameters(recurse=False)
        yield from (getattr(self, name) for name in getattr(self, "parametrizations", ()))

    def reset_parameters(self) -> None:
        """Draw all parameters afresh, uniform in ±1/√hidden_size."""
        start_uniform(self.hidden_size, *self._iter_weights())

    def _begin(self, x: Any, ndim: int) -> tuple[Tensor, Any]:
        """The input in the type that the state is carried in, and the type of the results."""
        name, x = type(self).__name__, pb.asarray(x)
        if x.ndim not in (ndim - 1, ndim) or x.shape[-1] != self.input_size:
            raise ValueError(
                f"{name}: the input {x.shape} needs {ndim - 1} or {ndim} axes, "
                f"the last of size {self.input_size}"
            )
        (x, _), dtype = floats(name, x, next(self._iter_weights()))
        return x, dtype

    def _first_state(self, given: Any, leading: tuple[int, ...], dtype: Any) -> State:
        sizes = (self.proj_size or self.hidden_size, self.hidden_size)[: 1 + self._has_cell]
        shapes = [(*leading, size) for size in sizes]
        if given is None:
            return tuple(pb.zeros(shape, dtype=accumulator_type(dtype)) for shape in shapes)
        parts = given if self._has_cell and isinstance(given, tuple | list) else [given]
        state = tuple(pb.astype(part, accumulator_type(dtype)) for part in parts)
        if (found := [part.shape for part in state]) != shapes:
            wanted, have = (" and ".join(map(str, listed)) for listed in (shapes, found))
            raise ValueError(f"{type(self).__name__}: the state must be {wanted}, not {have}")
        return state

    def _last_state(self, state: Any, dtype: Any) -> Any:
        parts = tuple(pb.astype(part, dtype) for part in state)
        return parts if self._has_cell else parts[0]

    def _prepare_step(
        self, x: Tensor, suffix: str
    ) -> tuple[Tensor, Callable[[State, Tensor], State]]:
        """The projection of the input, of all steps at once, and the function of one step."""
        found = (getattr(self, name + suffix, None) for name in _WEIGHTS)
        w_ih, w_hh, b_ih, b_hh, w_hr = (w if w is None else pb.astype(w, x.dtype) for w in found)

        def step(state: State, given: Tensor) -> State:
            h, *rest = self._next(given, linear(state[0], w_hh, b_hh), state)
            new = h if w_hr is None else linear(h, w_hr), *rest
            return tuple(pb.astype(part, state[0].dtype) for part in new)  # as under `autocast`

        return linear(x, w_ih, b_ih), step


class _Plain(_Recurrent):
    _gates = 1
    nonlinearity: str

    def _choose(self, nonlinearity: str) -> None:
        check_choice(type(self).__name__, "nonlinearity", nonlinearity, *_NONLINEARITIES)
        self.nonlinearity = nonlinearity

    def _next(self, given: Tensor, recalled: Tensor, state: State) -> State:
        return (_NONLINEARITIES[self.nonlinearity](given + recalled),)


class _Gated(_Recurrent):
    _gates = 3

    def _next(self, given: Tensor, recalled: Tensor, state: State) -> State:
        (r, z, n), (hr, hz, hn) = pb.split(given, 3, -1), pb.split(recalled, 3, -1)
        new = pb.tanh(n + sigmoid(r + hr) * hn)
        return (new + sigmoid(z + hz) * (state[0] - new),)


class _WithMemory(_Recurrent):
    _gates, _has_cell = 4, True

    def _next(self, given: Tensor, recalled: Tensor, state: State) -> State:
        i, f, g, o = pb.split(given + recalled, 4, -1)
        c = sigmoid(f) * state[1] + sigmoid(i) * pb.tanh(g)
        return sigmoid(o) * pb.tanh(c), c


class _Cell(_Recurrent):
    _shown_settings = ("input_size", "hidden_size", "bias")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, device, dtype)
        self.reset_parameters()

    def forward(self, x: Any, /, hx: Any = None) -> Any:
        """The state after `x`, which is `([batch,] input_size)`. `hx` is zeros by default."""
        x, dtype = self._begin(x, 2)
        given, step = self._prepare_step(x, "")
        return self._last_state(step(self._first_state(hx, x.shape[:-1], dtype), given), dtype)


class RNNCell(_Plain, _Cell):
    """One step of an `RNN`.

    >>> nn.RNNCell(3, 8)(pb.ones((2, 3))).shape
    (2, 8)
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self._choose(nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)


class GRUCell(_Gated, _Cell):
    """One step of a `GRU`.

    >>> cell, x = nn.GRUCell(3, 8), pb.ones((2, 3))
    >>> cell(x, cell(x)).shape
    (2, 8)
    """


class LSTMCell(_WithMemory, _Cell):
    """One step of an `LSTM`. Its state is a pair `(h, c)`.

    >>> h, c = nn.LSTMCell(3, 8)(pb.ones((2, 3)))
    >>> h.shape, c.shape
    ((2, 8), (2, 8))
    """


class _RNNBase(_Recurrent):
    _shown_settings = (
        *_Cell._shown_settings,
        "num_layers",
        "batch_first",
        "dropout",
        "bidirectional",
    )

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        name = type(self).__name__
        check_fraction(name, "dropout", dropout)
        if num_layers < 1:
            raise ValueError(f"{name}: num_layers must be positive, not {num_layers}")
        if not 0 <= proj_size < (hidden_size if self._has_cell else 1):
            raise ValueError(
                f"{name}: proj_size={proj_size} is only for an LSTM, below hidden_size"
            )
        self.num_layers, self.batch_first, self.dropout = num_layers, batch_first, dropout
        self.bidirectional, self.proj_size = bidirectional, proj_size
        for layer in range(num_layers):
            for suffix in (suffixes := self._suffixes(layer)):
                inputs = len(suffixes) * (proj_size or hidden_size) if layer else input_size
                self._add_weights(suffix, inputs, device, dtype)
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def flatten_parameters(self) -> None:
        """Does nothing: PyTorch's scripts call it."""

    def forward(self, x: Any, /, hx: Any = None, *, lengths: Any = None) -> tuple[Tensor, Any]:
        """Run over a sequence.

        Args:
            x: `(length, [batch,] input_size)`, or with `batch_first` the batch first.
            hx: The first state, `(layers * directions, [batch,] size)`, or for an LSTM a pair of
                them. By default, zeros.
            lengths: Each sequence stops at its own, as a packed one does in PyTorch, and gives
                zeros after it.

        Returns:
            The last layer's output at each step, and the last state of each layer and direction.
        """
        x, dtype = self._begin(x, 3)
        swapped = self.batch_first and x.ndim == 3
        x = pb.swapaxes(x, 0, 1) if swapped else x
        runs = self.num_layers * (1 + self.bidirectional)
        first = self._first_state(hx, (runs, *x.shape[1:-1]), dtype)
        live, lasts = None if lengths is None else self._live(x, lengths), list[State]()
        x = x if live is None else pb.where(live, x, 0)  # a NaN would reach the gradients
        for layer in range(self.num_layers):
            x, outputs = dropout(x, self.dropout, self.training and layer > 0), []
            for reverse, suffix in enumerate(self._suffixes(layer)):
                state = tuple(part[len(lasts)] for part in first)
                last, output = _scan_steps(
                    *self._prepare_step(x, suffix), state, live, bool(reverse)
                )
                lasts.append(last)
                outputs.append(output)
            x = pb.concat(outputs, axis=-1)
        y = pb.astype(pb.swapaxes(x, 0, 1) if swapped else x, dtype)
        return y, self._last_state(map(pb.stack, zip(*lasts, strict=True)), dtype)

    def _live(self, x: Tensor, lengths: Any) -> Tensor:
        """For each step and sequence, whether it counts."""
        name, steps = type(self).__name__, x.shape[0]
        lengths = pb.astype(integers(name, "lengths", lengths), pb.int64)
        if lengths.shape != x.shape[1:-1]:
            raise ValueError(f"{name}: lengths has shape {lengths.shape}, not {x.shape[1:-1]}")
        fits = (lengths >= 0) & (lengths <= steps)
        lengths = require(fits, lengths, f"{name}: a length is negative or longer than the input")
        return pb.less(
            pb.reshape(pb.arange(steps), (steps, *[1] * (x.ndim - 1))), lengths[..., None]
        )


def _scan_steps(
    given: Tensor, step: Callable[[State, Tensor], State], state: State, live: Any, reverse: bool
) -> tuple[State, Tensor]:
    def advance(old: State, row: tuple[Tensor, Any]) -> tuple[State, Tensor]:
        new, counts = step(old, row[0]), row[1]
        if counts is None:
            return new, new[0]
        kept = tuple(pb.where(counts, a, b) for a, b in zip(new, old, strict=True))
        return kept, pb.where(counts, new[0], 0)

    return pb.scan(advance, state, (given, live), reverse=reverse)


class RNN(_Plain, _RNNBase):
    """Layers of `h = nonlinearity(linear(x) + linear(h))`, with "tanh" or "relu".

    The other arguments are those of `LSTM`.

    >>> y, h = nn.RNN(3, 8, num_layers=2)(pb.ones((10, 4, 3)))
    >>> y.shape, h.shape
    ((10, 4, 8), (2, 4, 8))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self._choose(nonlinearity)
        settings = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *settings, device=device, dtype=dtype)


class GRU(_Gated, _RNNBase):
    """Layers of gated recurrent units. The weights hold the reset, update and new gates.

    The arguments are those of `LSTM`, but `proj_size` must be 0.

    >>> y, h = nn.GRU(3, 8, batch_first=True)(pb.ones((2, 10, 3)), lengths=pb.asarray([10, 4]))
    >>> y.shape, h.shape
    ((2, 10, 8), (1, 2, 8))
    """


class LSTM(_WithMemory, _RNNBase):
    """Layers of long short-term memory. The weights hold the input, forget, cell and output gates.

    Its state is a pair `(h, c)`. It runs on `pb.scan`, so the sequence is not unrolled.

    Args:
        input_size, hidden_size: The features of the input, and of the state.
        num_layers: How many are stacked.
        dropout: Acts between layers, in training mode.
        bidirectional: Also run backwards, and concatenate the two outputs.
        proj_size: If above 0, `h` is projected down to this size.

    >>> y, (h, c) = nn.LSTM(3, 8, bidirectional=True)(pb.ones((10, 2, 3)))
    >>> y.shape, h.shape
    ((10, 2, 16), (2, 2, 8))
    """
