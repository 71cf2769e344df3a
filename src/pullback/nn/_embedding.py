"""From integers to vectors: looked up, one-hot, or as rotations by position."""

import math
from typing import Any, ClassVar, Self

import pullback as pb
from pullback._array.arguments import axis_of
from pullback._tensor.parameter import Parameter
from pullback._tensor.tensor import Tensor
from pullback.nn import init
from pullback.nn._module import Module
from pullback.nn._operands import below, floats, integers, parameter
from pullback.nn._wrapper import Wrapper


def padding_row(operation: str, index: int | None, rows: int) -> int | None:
    if index is not None and not -rows <= index < rows:
        raise ValueError(f"{operation}: padding_idx={index} is out of range for {rows} rows")
    return None if index is None else index % rows


def embedding(
    x: Any,
    /,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` at the indices `x`, in the shape `(*x.shape, features)`.

    Args:
        weight: `(rows, features)`.
        padding_idx: A row that gets no gradient.
        max_norm, norm_type: Rows that are looked up and have a larger norm, of that order, are
            first shortened, in `weight` itself.
        scale_grad_by_freq: Divide each row's gradient by the number of times that it is in `x`.
        sparse: Accepted, but gradients are dense: `optim.SparseAdam` needs no others.

    Raises:
        IndexError: If an index is out of range, or negative.

    >>> nn.embedding([1, 1], pb.asarray([[1.0, 2.0], [3.0, 4.0]])).tolist()
    [[3.0, 4.0], [3.0, 4.0]]
    """
    weight = pb.asarray(weight)
    if weight.ndim != 2:
        raise ValueError(f"embedding: the weight {weight.shape} is not (rows, features)")
    x = below(weight.shape[0], integers("embedding", "the indices", x))
    if max_norm is not None:
        old = weight[x].detach()
        norms = pb.linalg.vector_norm(old, axis=-1, keepdims=True, ord=norm_type)
        new = old * pb.where(norms > max_norm, max_norm / (norms + 1e-7), 1)
        weight[x] = new + (weight[x] - old)  # zeros, which keep the derivative of the rows
    rows = weight[x]
    if scale_grad_by_freq:
        counts = pb.zeros(weight.shape[0], dtype=pb.int64).at[x].add(1)[x]
        rows = rows.detach() + (rows - rows.detach()) / counts[..., None]
    if (padding := padding_row("embedding", padding_idx, weight.shape[0])) is not None:
        rows = pb.where((x == padding)[..., None], rows.detach(), rows)
    return pb.copy(rows)


class Table(Module):
    """The weight and the settings of a layer that looks up rows."""

    _shown_settings: ClassVar[tuple[str, ...]] = ("num_embeddings", "embedding_dim", "padding_idx")

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.weight = parameter(self, (num_embeddings, embedding_dim), device, dtype)
        self.num_embeddings, self.embedding_dim = self.weight.shape
        self.padding_idx = padding_row(type(self).__name__, padding_idx, self.num_embeddings)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.reset_parameters()

    @classmethod
    def from_pretrained(cls, embeddings: Any, freeze: bool = True, **settings: Any) -> Self:
        """A layer with these rows, frozen by default. `settings` go to the constructor."""
        weight = Parameter(embeddings, requires_grad=not freeze)
        if weight.ndim != 2:
            raise ValueError(f"from_pretrained: {weight.shape} is not (rows, features)")
        layer = cls(*weight.shape, **settings)
        layer.weight = weight
        return layer

    def reset_parameters(self) -> None:
        """Draw the weight afresh."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0


class Embedding(Table):
    """`embedding` in a `weight` that starts standard normal, with zeros at `padding_idx`.

    Args:
        num_embeddings, embedding_dim: The shape of `weight`.

    >>> nn.Embedding(100, 8)(pb.asarray([[4, 2, 7]])).shape
    (1, 3, 8)
    """

    def forward(self, x: Any, /) -> Tensor:
        norm = self.max_norm, self.norm_type
        return embedding(x, self.weight, self.padding_idx, *norm, self.scale_grad_by_freq)


def one_hot(x: Any, /, num_classes: int = -1) -> Tensor:
    """For each index, int64 zeros with a 1 there. By default the largest index is the last class.

    >>> nn.one_hot([2, 0], 3).tolist()
    [[0, 0, 1], [1, 0, 0]]
    """
    x = integers("one_hot", "the indices", x)
    classes = pb.arange(pb.astype(pb.max(x), pb.int64) + 1 if num_classes == -1 else num_classes)
    return pb.astype(below(classes.shape[0], x)[..., None] == classes, pb.int64)


def rotary_embedding(
    x: Any,
    /,
    positions: Any = None,
    offset: Any = 0,
    *,
    base: float = 10000.0,
    interleaved: bool = False,
    frequencies: Any = None,
    axis: int = -2,
) -> Tensor:
    """Rotary position embedding (RoPE): turn pairs of the last axis by their position.

    Pair `i` turns by `position * base ** (-2 * i / features)`.

    Args:
        positions: `(length,)` or `(batch, length)`. By default they count from 0. The batch is axis
            0 of `x`.
        offset: Added to the positions: a number, or a tensor of shape `()` or `(batch,)`.
        interleaved: Pair `i` is the features `2i` and `2i + 1`, and not `i` and `i + features / 2`.
        frequencies: Replaces the powers of `base`. If there are fewer of them than pairs, the last
            features are left alone.
        axis: The axis of the positions.

    >>> turned = nn.rotary_embedding(pb.asarray([[1.0, 0.0]]), offset=pb.pi / 2)
    >>> pb.abs(pb.round(turned)).tolist()
    [[0.0, 1.0]]
    """
    (x,), dtype = floats("rotary_embedding", x)
    if (axis := axis_of("rotary_embedding", axis, x.shape)) == x.ndim - 1:
        raise ValueError(f"rotary_embedding: {x.shape} needs its positions before its features")
    features = x.shape[-1]
    if frequencies is None:
        if features % 2:
            raise ValueError(f"rotary_embedding: the features of {x.shape} do not form pairs")
        frequencies = float(base) ** (pb.arange(0, features, 2, dtype=x.dtype) / -features)
    rates = pb.asarray(frequencies, x.dtype)
    if rates.ndim != 1 or 2 * (pairs := rates.shape[0]) > features:
        raise ValueError(f"rotary_embedding: frequencies {rates.shape} do not fit {x.shape}")
    angles = _positions(x, axis, positions, offset) * rates
    first, second = (
        (x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2])
        if interleaved
        else (x[..., :pairs], x[..., pairs : 2 * pairs])
    )
    cos, sin = pb.cos(angles), pb.sin(angles)
    turned = [first * cos - second * sin, second * cos + first * sin]
    if interleaved:
        turned = [pb.reshape(pb.stack(turned, axis=-1), (*x.shape[:-1], 2 * pairs))]
    return pb.astype(pb.concat([*turned, x[..., 2 * pairs :]], axis=-1), dtype)


def _positions(x: Tensor, axis: int, positions: Any, offset: Any) -> Tensor:
    """The positions, in a shape that broadcasts against `x`."""
    length, batches = x.shape[axis], [(), (1,), *[x.shape[:1]] * (axis > 0)]
    places = pb.asarray(pb.arange(length) if positions is None else positions, x.dtype)
    offset = pb.asarray(offset, x.dtype)
    if places.shape not in [(*batch, length) for batch in batches] or offset.shape not in batches:
        raise ValueError(
            f"rotary_embedding: positions {places.shape} and an offset {offset.shape} do not fit "
            f"axis {axis} of {x.shape}; they are ([batch,] length) and ([batch])"
        )
    places = places + offset[..., None]
    sizes = {0: math.prod(places.shape[:-1]), axis: length}
    return pb.reshape(places, [sizes.get(at, 1) for at in range(x.ndim)])


class RotaryEmbedding(Wrapper, of=rotary_embedding, inputs=3):
    """`rotary_embedding` as a module, which is called with `x`, `positions` and `offset`."""
