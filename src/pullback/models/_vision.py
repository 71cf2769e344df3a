"""ViT and DINOv2, and what they share with other models of images."""

import math
from typing import Any

import pullback as pb
from pullback import Tensor, nn
from pullback.models._config import Config
from pullback.models._encoder import MLP, Attention, Block, attention, mlp
from pullback.models._heads import classifier, name_labels
from pullback.models._layers import Convolution, LayerNorm, activation, dropout, linear, linears
from pullback.models._pretrained import Pretrained, also_takes
from pullback.models._tasks import Task
from pullback.models._weights import Weights


def images(pixels: Any) -> Tensor:
    x = pb.asarray(pixels)
    if not pb.isdtype(x.dtype, "real floating"):
        raise TypeError(f"the pixels must be scaled to floats as the model expects, not {x.dtype}")
    if x.ndim != 4:
        raise ValueError(f"the pixels must be (batch, channels, height, width), not {x.shape}")
    return x


class ImageModel(Pretrained):
    classifier: Any = None

    def _add_classifier(self, c: Config, task: Task, w: Weights, width: int) -> None:
        if task.has_head:
            self.classifier = classifier(c, task, w, width)
            self.labels = name_labels(c, task, self.classifier)

    def _states(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _pool(self, states: Tensor) -> Tensor:
        raise NotImplementedError

    @also_takes(pixel_values="pixels")
    def forward(self, pixels: Any) -> Any:
        """The logits of the classes; or without a head, the last hidden state."""
        states = self._states(images(pixels))
        return states if self.classifier is None else self.classifier(self._pool(states))


def _height_and_width(c: Config, key: str, default: int) -> tuple[int, int]:
    given = c.get(key, default)
    sides = given if isinstance(given, list) and len(given) == 2 else [given] * 2
    height, width = (Config({key: side}).size(key) for side in sides)
    return height, width


def _attention(c: Config, w: Weights) -> Attention:
    names = "attention.query attention.key attention.value output.dense"
    names = "q_proj k_proj v_proj o_proj" if "attention.q_proj.weight" in w else names
    heads = c.heads("num_attention_heads", width := c.size("hidden_size"))
    c.require(head_dim=width // heads)
    rate, bias = c.fraction("attention_probs_dropout_prob", 0.0), c.flag("qkv_bias", True)
    return attention(w / "attention", names, width, heads, rate, (bias,) * 3)


class ViT(ImageModel):
    _eps, _patch = 1e-12, 16  # by default

    def __init__(self, c: Config, w: Weights, task: Task) -> None:
        width, channels, e = c.size("hidden_size"), c.size("num_channels", 3), w / "embeddings"
        size = _height_and_width(c, "image_size", 224)
        patch = _height_and_width(c, "patch_size", self._patch)
        self.patches = Convolution(
            e / "patch_embeddings.projection", (width, channels, *patch), patch, 0, bias=True
        )
        count = (size[0] // patch[0]) * (size[1] // patch[1])
        self.cls_token = e.parameter("cls_token", 1, 1, width)
        self.position_embeddings = e.parameter("position_embeddings", 1, count + 1, width)
        layers = w / ("layers" if "layers.0.mlp.fc1.weight" in w else "encoder.layer")
        self.layers = nn.ModuleList(
            self._read_block(c, layers / i) for i in range(c.size("num_hidden_layers"))
        )
        self.norm = self._read_norm(c, w / "layernorm")
        self._add_classifier(
            c, task, w.beside("classifier"), width * (1 + isinstance(self, Dinov2))
        )
        self._image_shape, self._dropout = (channels, *size), c.fraction("hidden_dropout_prob", 0.0)

    def _read_norm(self, c: Config, w: Weights) -> LayerNorm:
        return LayerNorm(w, c.size("hidden_size"), c.fraction("layer_norm_eps", self._eps))

    def _read_block(self, c: Config, w: Weights) -> Block:
        names = "mlp.fc1 mlp.fc2" if "mlp.fc1.weight" in w else "intermediate.dense output.dense"
        sizes = c.size("hidden_size"), c.size("intermediate_size")
        return Block(
            _attention(c, w),
            mlp(w, names, *sizes, activation(c, "hidden_act", "gelu")),
            [self._read_norm(c, w / name) for name in ("layernorm_before", "layernorm_after")],
            c.fraction("hidden_dropout_prob", 0.0),
            norm_first=True,
        )

    def _input_specs(self) -> dict[str, pb.Spec]:
        return {"pixel_values": pb.Spec(("batch", *self._image_shape), pb.float32)}

    def _place(self, image: Tensor) -> Tensor:
        """What is added to the class token and to the patches of such images."""
        if image.shape[1:] != self._image_shape:
            raise ValueError(
                f"the model takes images of {self._image_shape}, not {image.shape[1:]}"
            )
        return self.position_embeddings

    def _states(self, x: Tensor) -> Tensor:
        places, x = self._place(x), self.patches(x)
        batch, width, rows, columns = x.shape
        first = pb.broadcast_to(self.cls_token.astype(x.dtype), (batch, 1, width))
        x = pb.concat([first, x.reshape(batch, width, rows * columns).mT], axis=1)
        x = dropout(self, x + places, self._dropout)
        for layer in self.layers:
            x = layer(x)
        states: Tensor = self.norm(x)
        return states

    def _pool(self, states: Tensor) -> Tensor:
        return states[:, 0]


class Scaled(nn.Module):
    """A part of a block, with a learned gain for each feature of its result."""

    def __init__(self, inner: nn.Module, w: Weights, width: int) -> None:
        self.inner, self.gain = inner, w.parameter("lambda1", width)

    def forward(self, *inputs: Any) -> Any:
        return self.inner(*inputs) * self.gain


def _swiglu(w: Weights, width: int, wide: int) -> MLP:
    inner = (int(wide * 2 / 3) + 7) // 8 * 8
    if "weights_in.weight" in w:
        (gate, up), down = linears(w / "weights_in", width, [inner] * 2, True), "weights_out"
    else:
        gate, up, down = (
            *(linear(w / x, width, inner) for x in ("gate_proj", "up_proj")),
            "down_proj",
        )
    return MLP(up, linear(w / down, inner, width), nn.silu, gate=gate)


class Dinov2(ViT):
    _eps, _patch = 1e-6, 14

    def _read_block(self, c: Config, w: Weights) -> Block:
        width, self._untrainable = c.size("hidden_size"), c.find_untrainable("drop_path_rate")
        wide, f = int(width * c.number("mlp_ratio", 4)), activation(c, "hidden_act", "gelu")
        is_gated, place = c.flag("use_swiglu_ffn"), w / "mlp"
        mix = _swiglu(place, width, wide) if is_gated else mlp(place, "fc1 fc2", width, wide, f)
        return Block(
            Scaled(_attention(c, w), w / "layer_scale1", width),
            Scaled(mix, w / "layer_scale2", width),
            [self._read_norm(c, w / name) for name in ("norm1", "norm2")],
            0.0,
            norm_first=True,
        )

    def _input_specs(self) -> dict[str, pb.Spec]:
        return {"pixel_values": pb.Spec(("batch", self._image_shape[0], 224, 224), pb.float32)}

    def _place(self, image: Tensor) -> Tensor:
        """The learned grid is stretched over an image of any size."""
        self._untrainable.refuse_training(self.training)
        table, (height, width) = self.position_embeddings, image.shape[2:]
        rows, columns = height // self.patches.stride[0], width // self.patches.stride[1]
        side, features = math.isqrt(table.shape[1] - 1), table.shape[2]
        grid = (
            table[:, 1:]
            .mT.reshape(1, features, side, side)
            .astype(pb.result_type(table, pb.float32))
        )
        grid = nn.interpolate(grid, (rows, columns), mode="bicubic", align_corners=False)
        return pb.concat([table[:, :1], grid.reshape(1, features, rows * columns).mT], axis=1)

    def _pool(self, states: Tensor) -> Tensor:
        return pb.concat([states[:, 0], pb.mean(states[:, 1:], axis=1)], axis=1)
