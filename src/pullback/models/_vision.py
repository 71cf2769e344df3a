"""ViT and ResNet, which classify images."""

from typing import Any

import pullback as pb
from pullback import Tensor, nn
from pullback.models._config import Config
from pullback.models._encoder import MLP, Attention, Block
from pullback.models._layers import Convolution, LayerNorm, Linear, activation, dropout
from pullback.models._weights import Weights


def classifier(c: Config, w: Weights, width: int) -> Linear:
    weight = w.read("weight", len(c.table("id2label")) or -1, width)
    return Linear(*w.rows(weight), w.parameter("bias", weight.shape[0]))


def labels(c: Config, count: int) -> dict[int, str]:
    names = c.table("id2label")
    return {i: names.get(str(i), f"LABEL_{i}") for i in range(count)}


def images(pixels: Any) -> Tensor:
    x = pb.asarray(pixels)
    if not pb.isdtype(x.dtype, "real floating"):
        raise TypeError(f"the pixels must be scaled to floats as the model expects, not {x.dtype}")
    if x.ndim != 4:
        raise ValueError(f"the pixels must be (batch, channels, height, width), not {x.shape}")
    return x


def height_and_width(c: Config, key: str, default: int) -> tuple[int, int]:
    given = c.get(key, default)
    sides = given if isinstance(given, list) and len(given) == 2 else [given] * 2
    height, width = (Config({key: side}).size(key) for side in sides)
    return height, width


def vit_block(c: Config, w: Weights, index: int) -> Block:
    if f"layers.{index}.mlp.fc1.weight" in w:  # the newer of two ways to name them
        w, names = w / "layers" / index, ("q_proj", "k_proj", "v_proj", "o_proj")
        dense = w / "mlp.fc1", w / "mlp.fc2"
    else:
        w = w / "encoder.layer" / index
        names = "attention.query", "attention.key", "attention.value", "output.dense"
        dense = w / "intermediate.dense", w / "output.dense"
    width, eps = c.size("hidden_size"), c.fraction("layer_norm_eps", 1e-12)
    heads = c.heads("num_attention_heads", width)
    rate = c.fraction("attention_probs_dropout_prob", 0.0)
    c.require(head_dim=width // heads)
    biases = (c.flag("qkv_bias", True),) * 3
    return Block(
        Attention([w / "attention" / name for name in names], width, heads, rate, biases),
        MLP(dense, width, c.size("intermediate_size"), activation(c, "hidden_act", "gelu")),
        [LayerNorm(w / name, width, eps) for name in ("layernorm_before", "layernorm_after")],
        c.fraction("hidden_dropout_prob", 0.0),
        norm_first=True,
    )


class ViT(nn.Module):
    def __init__(self, c: Config, w: Weights) -> None:
        width, channels, e = c.size("hidden_size"), c.size("num_channels", 3), w / "embeddings"
        size, patch = height_and_width(c, "image_size", 224), height_and_width(c, "patch_size", 16)
        self.patches = Convolution(
            e / "patch_embeddings.projection", (width, channels, *patch), patch, 0, bias=True
        )
        count = (size[0] // patch[0]) * (size[1] // patch[1])
        self.cls_token = e.parameter("cls_token", 1, 1, width)
        self.position_embeddings = e.parameter("position_embeddings", 1, count + 1, width)
        self.layers = nn.ModuleList(vit_block(c, w, i) for i in range(c.size("num_hidden_layers")))
        self.norm = LayerNorm(w / "layernorm", width, c.fraction("layer_norm_eps", 1e-12))
        self.classifier = classifier(c, w / "classifier", width)
        self.labels = labels(c, self.classifier.out_features)
        self._image_shape, self._dropout = (channels, *size), c.fraction("hidden_dropout_prob", 0.0)

    def _input_specs(self) -> dict[str, pb.Spec]:
        return {"pixel_values": pb.Spec(("batch", *self._image_shape), pb.float32)}

    def forward(self, pixels: Any) -> Any:
        """The logits of the classes."""
        if (x := images(pixels)).shape[1:] != self._image_shape:
            raise ValueError(f"the model takes images of {self._image_shape}, not {x.shape[1:]}")
        x = self.patches(x)
        batch, width, rows, columns = x.shape
        first = pb.broadcast_to(self.cls_token.astype(x.dtype), (batch, 1, width))
        x = pb.concat([first, x.reshape(batch, width, rows * columns).mT], axis=1)
        x = dropout(self, x + self.position_embeddings, self._dropout)
        for layer in self.layers:
            x = layer(x)
        return self.classifier(self.norm(x[:, 0]))


class NormedConvolution(nn.Module):
    def __init__(self, w: Weights, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        shape = outputs, inputs, size, size
        self.convolution = Convolution(w / "convolution", shape, stride, size // 2, bias=False)
        w = w / "normalization"
        self.normalization = norm = nn.BatchNorm2d(outputs)
        norm.weight, norm.bias = w.parameter("weight", outputs), w.parameter("bias", outputs)
        norm.running_mean = w.parameter("running_mean", outputs).detach()
        norm.running_var = w.parameter("running_var", outputs).detach()
        norm.to(norm.weight.dtype)  # which keeps the statistics in at least float32

    def forward(self, x: Tensor) -> Any:
        return self.normalization(self.convolution(x))


class Residual(nn.Module):
    def __init__(self, c: Config, w: Weights, inputs: int, outputs: int, stride: int) -> None:
        narrow = outputs // 4
        early, late = (stride, 1) if c.flag("downsample_in_bottleneck") else (1, stride)
        plans = {  # the inputs, outputs, size and stride of each convolution
            "basic": [(inputs, outputs, 3, stride), (outputs, outputs, 3)],
            "bottleneck": [
                (inputs, narrow, 1, early),
                (narrow, narrow, 3, late),
                (narrow, outputs, 1),
            ],
        }
        plan = c.choose("layer_type", plans, "bottleneck")
        self.shortcut: nn.Module = nn.Identity()
        if inputs != outputs or stride > 1:
            self.shortcut = NormedConvolution(w / "shortcut", inputs, outputs, 1, stride)
        self.layer = nn.ModuleList(
            NormedConvolution(w / "layer" / i, *sizes) for i, sizes in enumerate(plan)
        )
        self.activation = activation(c, "hidden_act", "relu")

    def forward(self, x: Tensor) -> Tensor:
        y, (*inner, last) = x, self.layer
        for layer in inner:
            y = nn.relu(layer(y))  # in transformers, hidden_act does not reach these
        return self.activation(last(y) + self.shortcut(x))


class ResNet(nn.Module):
    def __init__(self, c: Config, w: Weights) -> None:
        width = c.size("embedding_size", 64)
        depths, widths = c.each("depths", Config.size), c.each("hidden_sizes", Config.size)
        if not depths or len(depths) != len(widths):
            raise ValueError(f"the config's depths={depths} do not fit hidden_sizes={widths}")
        self.stem = NormedConvolution(
            w / "embedder.embedder", c.size("num_channels", 3), width, 7, 2
        )
        self._activation = activation(c, "hidden_act", "relu")
        self.layers = nn.Sequential()
        for stage, (depth, outputs) in enumerate(zip(depths, widths, strict=True)):
            for i in range(depth):
                stride = 2 if i == 0 and (stage or c.flag("downsample_in_first_stage")) else 1
                place = w / "encoder.stages" / stage / "layers" / i
                self.layers.append(Residual(c, place, width, outputs, stride))
                width = outputs
        self.classifier = classifier(c, w / "classifier.1", width)
        self.labels = labels(c, self.classifier.out_features)

    def _input_specs(self) -> dict[str, pb.Spec]:
        channels = self.stem.convolution.weight.shape[1]
        return {"pixel_values": pb.Spec(("batch", channels, "height", "width"), pb.float32)}

    def forward(self, pixels: Any) -> Any:
        """The logits of the classes."""
        x = nn.max_pool2d(self._activation(self.stem(images(pixels))), 3, 2, 1)
        return self.classifier(pb.mean(self.layers(x), axis=(2, 3)))
