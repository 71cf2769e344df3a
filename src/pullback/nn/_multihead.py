"""Attention with several heads, and with its projections."""

import math
from typing import Any

import pullback as pb
from pullback._support.dtypes import KIND, accumulator_type
from pullback._tensor.tensor import Tensor
from pullback.nn import init
from pullback.nn._attention import attention_weights, mix, scaled_dot_product_attention
from pullback.nn._dropout import dropout
from pullback.nn._linear import Linear, linear
from pullback.nn._module import Module
from pullback.nn._operands import check_fraction, parameter
from pullback.nn._reshaping import pad

_NAME = "MultiheadAttention"
MAX_PADDING = 2.0**32  # products of smaller numbers stay far from overflow


class MultiheadAttention(Module):
    """Projects queries, keys and values, attends with each head, and projects the joined heads.

    Args:
        embed_dim: The features of the queries and of the output. `num_heads` must divide it.
        dropout: On the attention weights, in training mode.
        add_bias_kv: Append a trained key and value to each sequence.
        add_zero_attn: Append a key and a value of zeros.
        kdim, vdim: The features of the keys and of the values. By default, `embed_dim`.

    >>> attention, x = nn.MultiheadAttention(8, 2, batch_first=True), pb.ones((3, 5, 8))
    >>> y, weights = attention(x, x, x, is_causal=True)
    >>> y.shape, weights[0, 1].tolist()
    ((3, 5, 8), [0.5, 0.5, 0.0, 0.0, 0.0])
    """

    _shown_settings = ("embed_dim", "num_heads", "dropout", "batch_first")

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(f"{_NAME}: embed_dim={embed_dim} does not form {num_heads} heads")
        check_fraction(_NAME, "dropout", dropout)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = (embed_dim if size is None else size for size in (kdim, vdim))
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first

        def new(wanted: bool, *shape: int, draw: Any = init.xavier_uniform_) -> Any:
            return draw(parameter(self, shape, device, dtype)) if wanted else None

        packed = embed_dim == self.kdim == self.vdim
        self.in_proj_weight = new(packed, 3 * embed_dim, embed_dim)
        self.q_proj_weight = new(not packed, embed_dim, embed_dim)
        self.k_proj_weight = new(not packed, embed_dim, self.kdim)
        self.v_proj_weight = new(not packed, embed_dim, self.vdim)
        self.in_proj_bias = new(bias, 3 * embed_dim, draw=init.zeros_)
        self.bias_k = new(add_bias_kv, 1, 1, embed_dim, draw=init.xavier_normal_)
        self.bias_v = new(add_bias_kv, 1, 1, embed_dim, draw=init.xavier_normal_)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Any]:
        """Attend, for inputs `(length, [batch,] features)`, or with `batch_first` the batch first.

        A boolean mask is true where a query may not look, the opposite of
        `scaled_dot_product_attention`'s. A floating one is added to the scores. A query that sees
        no key attends to nothing.

        Args:
            key_padding_mask: `([batch,] keys)`.
            need_weights: Return the weights. They cost nothing unless they are used, or dropped
                out.
            attn_mask: `(queries, keys)` or `(batch * heads, queries, keys)`.
            average_attn_weights: Average the weights over the heads.
            is_causal: Query `i` sees the keys up to `i`. It needs no mask.

        Returns:
            The output, in the shape of `query`, and the weights,
            `([batch,] [heads,] queries, keys)` or None.
        """
        q, k, v = self._project(query, key, value, key_padding_mask)
        masks = self._masks(q, k, key_padding_mask, attn_mask)
        keys = k.shape[-2]
        k, v = self._append_rows(k, self.bias_k), self._append_rows(v, self.bias_v)
        places = pb.arange(k.shape[-2])
        causal = (places > pb.arange(q.shape[-2])[:, None]) & (places < keys)
        if added := k.shape[-2] - keys:  # every query sees the added keys
            masks = [pad(mask, (0, added)) for mask in masks] + [causal] * is_causal
            is_causal = False
        p, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            weights = dropout(
                attention_weights(q, k, _merge_masks(masks + [causal] * is_causal)), p
            )
        if weights is not None and p:
            heads = pb.astype(mix(weights, v), v.dtype)
        else:
            heads = scaled_dot_product_attention(q, k, v, _merge_masks(masks), p, is_causal)
        y = pb.moveaxis(heads, -2, self._length_axis(heads.ndim - 1))
        if weights is not None:
            weights = pb.astype(
                pb.mean(weights, axis=-3) if average_attn_weights else weights, q.dtype
            )
        return self.out_proj(pb.reshape(y, (*y.shape[:-2], self.embed_dim))), weights

    def _length_axis(self, ndim: int) -> int:
        return int(self.batch_first and ndim == 3)

    def _project(self, query: Any, key: Any, value: Any, padding: Any) -> list[Tensor]:
        """The three as `([batch,] heads, length, head_dim)`."""
        q, k, v = inputs = [pb.asarray(x) for x in (query, key, value)]
        sizes, axis = (self.embed_dim, self.kdim, self.vdim), self._length_axis(q.ndim)
        if (
            q.ndim not in (2, 3)
            or (q.ndim, k.shape[:-1]) != (k.ndim, v.shape[:-1])
            or tuple(x.shape[-1] for x in inputs) != sizes
            or (q.ndim == 3 and q.shape[1 - axis] != k.shape[1 - axis])
        ):
            order = "[batch,] length" if self.batch_first else "length, [batch]"
            raise ValueError(
                f"{_NAME}: query {q.shape}, key {k.shape} and value {v.shape} are not "
                f"({order}, features), with the features {sizes} and a value for each key"
            )
        packed, bias = self.in_proj_weight, self.in_proj_bias
        k, v = (clear_padding(self, x, padding) for x in (k, v))
        inputs = [k if query is key else q, k, v]
        if packed is not None and query is key is value:
            parts = list(pb.split(linear(k, packed, bias), 3, -1))
        else:
            apart = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
            weights = apart if packed is None else pb.split(packed, 3)
            biases = [None] * 3 if bias is None else pb.split(bias, 3)
            parts = list(map(linear, inputs, weights, biases))
        heads = self.num_heads, self.head_dim
        return [pb.moveaxis(pb.reshape(x, x.shape[:-1] + heads), axis, -2) for x in parts]

    def _append_rows(self, x: Tensor, bias: Any) -> Tensor:
        """Keys or values, followed by the learned one and the zero one, if there are such."""
        shape = (*x.shape[:-2], 1, self.head_dim)
        if bias is not None:
            row = pb.reshape(bias, (self.num_heads, 1, self.head_dim))
            x = pb.concat([x, pb.broadcast_to(row, shape)], axis=-2)
        return pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x

    def _masks(self, q: Tensor, k: Tensor, padding: Any, pairs: Any) -> list[Tensor]:
        """Those that are given, in shapes that broadcast against the scores."""
        *batch, heads, queries, _ = q.shape
        keys, masks = k.shape[-2], []
        if padding is not None:
            masks.append(_mask("key_padding_mask", padding, (*batch, keys))[..., None, None, :])
        if pairs is not None:
            each = (math.prod(batch) * heads, queries, keys)
            mask = _mask("attn_mask", pairs, (queries, keys), each)
            masks.append(
                pb.reshape(mask, (*batch, heads, queries, keys)) if mask.ndim > 2 else mask
            )
        return masks


def clear_padding(attention: Module, x: Tensor, padding: Any) -> Tensor:
    """`x` with zeros for the NaNs and huge numbers in its padding.

    A linear layer would multiply them by a zero cotangent, and give its weight the gradient NaN.
    Ordinary numbers stay, so that the results in the padding are PyTorch's.
    """
    if padding is None or KIND[x.dtype] != "f":
        return x
    swapped = x.ndim == 3 and not getattr(attention, "batch_first", False)
    mask = _mask("key_padding_mask", padding, x.shape[1::-1] if swapped else x.shape[:-1])
    hidden = mask if mask.dtype == pb.bool else mask <= pb.finfo(mask.dtype).min
    is_ordinary = pb.abs(pb.astype(x, accumulator_type(x.dtype))) < MAX_PADDING
    return pb.where((hidden.T if swapped else hidden)[..., None] & ~is_ordinary, 0, x)


def _mask(name: str, given: Any, *shapes: tuple[int, ...]) -> Tensor:
    mask = pb.asarray(given)
    if KIND[mask.dtype] not in "bf":
        raise TypeError(f"{_NAME}: {name} must be boolean or floating, not {mask.dtype}")
    if mask.shape not in shapes:
        raise ValueError(f"{_NAME}: {name} is {mask.shape}, not {' or '.join(map(str, shapes))}")
    return mask


def _merge_masks(masks: list[Tensor]) -> Any:
    """One mask as `scaled_dot_product_attention` takes it: true where a query may look."""
    seen: Any = None
    for mask in sorted(masks, key=lambda mask: mask.dtype == pb.bool):
        if mask.dtype != pb.bool:
            seen = mask if seen is None else seen + mask
        elif seen is None or seen.dtype == pb.bool:
            seen = ~mask if seen is None else seen & ~mask
        else:
            seen = pb.where(mask, -math.inf, seen)
    return seen
