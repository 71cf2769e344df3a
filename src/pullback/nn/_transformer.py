"""The transformer, and its layers. Masks are as in `MultiheadAttention`."""

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar

import pullback as pb
from pullback._array.arguments import check_choice
from pullback._tensor.tensor import Tensor
from pullback.nn import init
from pullback.nn._activations import gelu, relu
from pullback.nn._containers import Layer, ModuleList
from pullback.nn._dropout import Dropout
from pullback.nn._linear import Linear
from pullback.nn._module import Module
from pullback.nn._multihead import MultiheadAttention, clear_padding
from pullback.nn._normalization import LayerNorm

_ACTIVATIONS: dict[str, Layer] = {"relu": relu, "gelu": gelu}


class _TransformerLayer(Module):
    """Residual blocks: one for each of the `_attentions`, and then a perceptron."""

    _attentions: ClassVar[tuple[str, ...]]
    self_attn: MultiheadAttention

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Layer = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if not callable(activation):
            check_choice(type(self).__name__, "activation", activation, *_ACTIVATIONS)
            activation = _ACTIVATIONS[activation]
        shared: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        for name in self._attentions:
            heads = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **shared)
            setattr(self, name, heads)
        self.linear1 = Linear(d_model, dim_feedforward, **shared)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **shared)
        for block in range(1, len(self._attentions) + 2):
            setattr(self, f"norm{block}", LayerNorm(d_model, layer_norm_eps, **shared))
            setattr(self, f"dropout{block}", Dropout(dropout))
        self.activation, self.norm_first = activation, norm_first

    def _blocks(self, x: Any, padding: Any, *attentions: Callable[[Tensor], Tensor]) -> Tensor:
        y = clear_padding(self.self_attn, pb.asarray(x), padding)
        for block, f in enumerate([*attentions, self._perceptron], 1):
            norm, drop = getattr(self, f"norm{block}"), getattr(self, f"dropout{block}")
            y = y + drop(f(norm(y))) if self.norm_first else norm(y + drop(f(y)))
        return y

    def _perceptron(self, x: Tensor) -> Any:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


def _bind_attention(attention: Module, memory: Any, mask: Any, padding: Any, causal: Any) -> Layer:
    """Attention to `memory`, or without one to the input itself."""
    masks = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": bool(causal)}

    def attend(x: Tensor) -> Any:
        source = x if memory is None else memory
        return attention(x, source, source, need_weights=False, **masks)[0]

    return attend


class TransformerEncoderLayer(_TransformerLayer):
    """Self-attention and a feed-forward network, each with a residual and a layer norm.

    Args:
        d_model: The features of the input and of the output.
        nhead: The number of heads, which must divide `d_model`.
        dim_feedforward: The hidden width of the feed-forward network.
        activation: "relu", "gelu", a function or a module.
        norm_first: Normalise before each block (pre-norm), and not after its residual.

    >>> layer = nn.TransformerEncoderLayer(8, 2, 32, batch_first=True)
    >>> layer(pb.ones((3, 5, 8)), is_causal=True).shape
    (3, 5, 8)
    """

    _attentions = ("self_attn",)

    def forward(
        self,
        src: Any,
        src_mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: bool | None = False,
    ) -> Tensor:
        """The result has the shape of `src`. Shapes and masks are as in `MultiheadAttention`."""
        own = _bind_attention(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        return self._blocks(src, src_key_padding_mask, own)


class TransformerDecoderLayer(_TransformerLayer):
    """Like `TransformerEncoderLayer`, with attention to `memory` as its second block.

    >>> layer = nn.TransformerDecoderLayer(8, 2, 32, batch_first=True)
    >>> layer(pb.ones((3, 5, 8)), memory=pb.ones((3, 7, 8)), tgt_is_causal=True).shape
    (3, 5, 8)
    """

    _attentions = ("self_attn", "multihead_attn")
    multihead_attn: MultiheadAttention

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool | None = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """The `tgt_` masks are for self-attention, and the `memory_` ones for `memory`."""
        own = _bind_attention(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        masks = memory_mask, memory_key_padding_mask, memory_is_causal
        other = _bind_attention(self.multihead_attn, pb.asarray(memory), *masks)
        return self._blocks(tgt, tgt_key_padding_mask, own, other)


class _TransformerStack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Layer | None) -> None:
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def _through(self, x: Any, *args: Any, **masks: Any) -> Any:
        for layer in self.layers:
            x = layer(x, *args, **masks)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_TransformerStack):
    """Copies of a layer, which start with its weights, and then `norm`.

    `enable_nested_tensor` and `mask_check` are accepted, and do nothing.

    >>> encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 32), num_layers=2)
    >>> encoder(pb.ones((5, 3, 8))).shape
    (5, 3, 8)
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Layer | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Any,
        mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: bool | None = None,
    ) -> Any:
        """Apply the layers in turn. `mask` is their `src_mask`."""
        return self._through(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )


class TransformerDecoder(_TransformerStack):
    """Like `TransformerEncoder`, for decoder layers. It takes the arguments that they do."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Layer | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Any:
        """Apply the layers in turn, each with the same `memory` and masks."""
        return self._through(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )


class Transformer(Module):
    """An encoder and a decoder, each with a last norm. Matrices start from `xavier_uniform_`.

    Args:
        custom_encoder, custom_decoder: Modules to use in place of the stacks. The other arguments
            are those of `TransformerEncoderLayer`.

    >>> model = nn.Transformer(8, 2, 1, 1, dim_feedforward=32, batch_first=True)
    >>> model(src=pb.ones((3, 7, 8)), tgt=pb.ones((3, 5, 8)), tgt_is_causal=True).shape
    (3, 5, 8)
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Layer = "relu",
        custom_encoder: Layer | None = None,
        custom_decoder: Layer | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        def stack(kind: Any, layer: Any, count: int) -> Any:
            blocks = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps
            norm = LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype)
            return kind(layer(*blocks, batch_first, norm_first, bias, device, dtype), count, norm)

        if custom_encoder is None:
            custom_encoder = stack(TransformerEncoder, TransformerEncoderLayer, num_encoder_layers)
        if custom_decoder is None:
            custom_decoder = stack(TransformerDecoder, TransformerDecoderLayer, num_decoder_layers)
        self.encoder, self.decoder = custom_encoder, custom_decoder
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        for x in self.parameters():
            if x.ndim > 1:
                init.xavier_uniform_(x)

    def forward(
        self,
        src: Any,
        tgt: Any,
        src_mask: Any = None,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        src_key_padding_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Any:
        """Encode `src` as the memory, and decode `tgt`. The result has the shape of `tgt`."""
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: Any = None, dtype: Any = None) -> Tensor:
        """The causal mask of `sz` positions: -inf above the diagonal, and otherwise 0."""
        return pb.triu(pb.full((sz, sz), -math.inf, dtype=dtype, device=device), k=1)
