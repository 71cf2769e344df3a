"""ResNets, as transformers and timm store them."""

import re
from collections.abc import Sequence
from itertools import count, takewhile
from typing import Any

import pullback as pb
from pullback import Tensor, nn
from pullback.models._config import Config
from pullback.models._layers import Activation, Convolution, activation
from pullback.models._tasks import Task
from pullback.models._vision import ImageModel
from pullback.models._weights import Weights

# A "d" marks a stem of three convolutions, and shortcuts that average before they skip pixels.
TIMM = re.compile(r"(?:wide_)?resnet\d+(d?)(?:_2)?|resnext\d+(d?)_(\d+)x\d+d")


class NormedConvolution(nn.Module):
    """`shape` is that of the weight."""

    def __init__(
        self, places: Sequence[Weights], shape: Sequence[int], stride: int = 1, groups: int = 1
    ) -> None:
        (convolution, w), outputs = places, shape[0]
        self.convolution = Convolution(convolution, shape, stride, shape[2] // 2, False, groups)
        self.normalization = norm = nn.BatchNorm2d(outputs)
        norm.weight, norm.bias = w.parameter("weight", outputs), w.parameter("bias", outputs)
        norm.running_mean = w.buffer("running_mean", outputs)
        norm.running_var = w.buffer("running_var", outputs)
        norm.to(norm.weight.dtype)  # which keeps the statistics in at least float32

    def forward(self, x: Tensor) -> Any:
        return self.normalization(self.convolution(x))


class Residual(nn.Module):
    def __init__(self, layers: Sequence[Any], shortcut: Any, f: Activation) -> None:
        self.shortcut, self.layer, self.activation = shortcut, nn.ModuleList(layers), f

    def forward(self, x: Tensor) -> Tensor:
        y, (*inner, last) = x, self.layer
        for layer in inner:
            y = nn.relu(layer(y))  # in transformers, hidden_act does not reach these
        return self.activation(last(y) + self.shortcut(x))


def _normed(w: Weights, inputs: int, outputs: int, size: int, stride: int = 1) -> NormedConvolution:
    places = w / "convolution", w / "normalization"
    return NormedConvolution(places, (outputs, inputs, size, size), stride)


def _residual(c: Config, w: Weights, inputs: int, outputs: int, stride: int) -> Residual:
    narrow = outputs // 4
    early, late = (stride, 1) if c.flag("downsample_in_bottleneck") else (1, stride)
    plans = {  # the inputs, outputs, size and stride of each convolution
        "basic": [(inputs, outputs, 3, stride), (outputs, outputs, 3)],
        "bottleneck": [(inputs, narrow, 1, early), (narrow, narrow, 3, late), (narrow, outputs, 1)],
    }
    plan = c.choose("layer_type", plans, "bottleneck")
    shortcut: Any = nn.Identity()
    if inputs != outputs or stride > 1:
        shortcut = _normed(w / "shortcut", inputs, outputs, 1, stride)
    layers = [_normed(w / "layer" / i, *sizes) for i, sizes in enumerate(plan)]
    return Residual(layers, shortcut, activation(c, "hidden_act", "relu"))


class ResNet(ImageModel):
    stem: Any

    def __init__(self, c: Config, w: Weights, task: Task) -> None:
        width, self._channels = c.size("embedding_size", 64), c.size("num_channels", 3)
        depths, widths = c.each("depths", Config.size), c.each("hidden_sizes", Config.size)
        if not depths or len(depths) != len(widths):
            raise ValueError(f"the config's depths={depths} do not fit hidden_sizes={widths}")
        self.stem = _normed(w / "embedder.embedder", self._channels, width, 7, 2)
        self._activation = activation(c, "hidden_act", "relu")
        self.layers = nn.Sequential()
        for stage, (depth, outputs) in enumerate(zip(depths, widths, strict=True)):
            for i in range(depth):
                stride = 2 if i == 0 and (stage or c.flag("downsample_in_first_stage")) else 1
                place = w / "encoder.stages" / stage / "layers" / i
                self.layers.append(_residual(c, place, width, outputs, stride))
                width = outputs
        self._add_classifier(c, task, w.beside("classifier.1"), width)

    def _input_specs(self) -> dict[str, pb.Spec]:
        return {"pixel_values": pb.Spec(("batch", self._channels, "height", "width"), pb.float32)}

    def _states(self, x: Tensor) -> Tensor:
        states: Tensor = self.layers(nn.max_pool2d(self._activation(self.stem(x)), 3, 2, 1))
        return states

    def _pool(self, states: Tensor) -> Tensor:
        return pb.mean(states, axis=(2, 3))


def _as_stored(w: Weights, conv: Any, norm: Any, stride: int = 1, groups: int = 1) -> Any:
    shape = (w / conv).find_shape("weight")
    if shape is None or len(shape) != 4:
        (w / conv).read("weight", -1, -1, -1, -1)  # which says what is wrong
    return NormedConvolution((w / conv, w / norm), shape or (), stride, groups)


def _timm_residual(w: Weights, stride: int, groups: int, averages: bool) -> Residual:
    shortcut: Any = nn.Identity()
    if averages and "downsample.1.weight" in w:
        pool = nn.AvgPool2d(2, stride, ceil_mode=True, count_include_pad=False)
        shortcut = nn.Sequential(*[pool] * (stride > 1), _as_stored(w / "downsample", 1, 2))
    elif "downsample.0.weight" in w:
        shortcut = _as_stored(w / "downsample", 0, 1, stride)
    plan = [(1, 1), (stride, groups), (1, 1)] if "conv3.weight" in w else [(stride, 1), (1, 1)]
    layers = [_as_stored(w, f"conv{i}", f"bn{i}", *x) for i, x in enumerate(plan, 1)]
    return Residual(layers, shortcut, nn.relu)


class TimmResNet(ResNet):
    """The config has only a name, and so the sizes come from the weights."""

    @staticmethod
    def read_name(c: Config) -> tuple[bool, int]:
        """Whether it is of the "d" kind, and the groups of its middle convolutions."""
        c.require(model_args={}, global_pool="avg")
        if not (name := TIMM.fullmatch(c.text("architecture"))):
            advice = "; of timm's models, pullback has the plain ResNets, and reads others as ONNX"
            c.refuse("architecture", advice)
        return bool(name[1] or name[2]), int(name[3] or 1)

    def __init__(self, c: Config, w: Weights, task: Task) -> None:
        is_deep, groups = self.read_name(c)
        stem: Any = [("conv1.0", "conv1.1", 2), ("conv1.3", "conv1.4"), ("conv1.6", "bn1")]
        parts = [_as_stored(w, *x) for x in (stem if is_deep else [("conv1", "bn1", 2)])]
        self.stem = nn.Sequential(*[x for part in parts for x in (nn.relu, part)][1:])
        self._channels, self._activation = parts[0].convolution.weight.shape[1], nn.relu
        self.layers = nn.Sequential()
        for stage in range(1, 5):
            later = (w / f"layer{stage}" / i for i in count(1))
            blocks = [w / f"layer{stage}.0", *takewhile(lambda x: "conv1.weight" in x, later)]
            for i, place in enumerate(blocks):
                stride = 2 if i == 0 and stage > 1 else 1
                self.layers.append(_timm_residual(place, stride, groups, is_deep))
        width = self.layers[-1].layer[-1].convolution.weight.shape[0]
        names = dict(enumerate(c.each("label_names", Config.text)))
        c = Config(c, id2label={str(at): text for at, text in names.items()})
        self._add_classifier(c, task, w.beside("fc"), width)
