"""Every layer and loss against PyTorch from one state dict: values, gradients and later state."""

import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from layers import ROWS, Draw, Row
from scipy import stats

import pullback as pb
from pullback import nn
from pullback.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")
TOLERANCE = {np.float32: 1e-4, np.float64: 1e-10}


def with_dim(name):
    def make(*args, **kwargs):
        return getattr(torch.nn, name)(
            *args, **{k.replace("axis", "dim"): kwargs[k] for k in kwargs}
        )

    return make


TORCH = SimpleNamespace(
    **{
        name: getattr(torch.nn.functional, name) if name.islower() else with_dim(name)
        for name in {row.name for row in ROWS.values()}
    }
)


def arrays(tree):
    return pb.tree.map(lambda x: x.detach().numpy().copy(), tree)


def close(ours, theirs, dtype=np.float64):
    assert_close(ours, arrays(theirs), rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])


def pair(row, dtype=np.float64):
    """Ours and theirs, with the same random state."""
    torch.manual_seed(0)
    ours, theirs = row.build(nn, pb.asarray), row.build(TORCH, torch.tensor)
    if isinstance(ours, nn.Module):
        for x in theirs.to(getattr(torch, dtype.__name__)).parameters():
            x.data += 0.3 * torch.randn_like(x)
        ours.to(dtype).load_state_dict(theirs.state_dict())
        assert dict(ours.named_parameters()).keys() == dict(theirs.named_parameters()).keys()
    return ours, theirs


def check(row, dtype, transform, modes):
    (ours, theirs), rng = pair(row, dtype), np.random.default_rng(1)
    is_module, varied = isinstance(ours, nn.Module), [draw.vary for draw in row.draws]

    def floating(tree):
        return [x for x in pb.tree.leaves(tree) if "float" in str(x.dtype)]

    def loss(model, values, cotangents):
        result = row.run(model if is_module else ours, values)
        return sum(map(pb.vdot, floating(result), cotangents), pb.zeros(())), result

    def both(values, cotangents):
        def of(given):
            merged = [x if y is None else y for x, y in zip(values, given[1], strict=True)]
            return loss(given[0], merged, cotangents)

        free = [x if vary else None for x, vary in zip(values, varied, strict=True)]
        return pb.grad(of, has_aux=True)((ours if is_module else None, free))

    step = transform(both)
    for training in modes if is_module else [True]:
        values = [x.astype(dtype) if x.dtype == float else x for x in (d(rng) for d in row.draws)]
        inputs = [torch.tensor(x, requires_grad=v) for x, v in zip(values, varied, strict=True)]
        if is_module:
            ours.train(training)
            theirs.train(training).zero_grad()
        expected = row.run(theirs, inputs)
        cotangents = [torch.randn_like(y) for y in floating(expected)]
        if cotangents:
            sum(
                (y * c).sum() for y, c in zip(floating(expected), cotangents, strict=True)
            ).backward()
        (model, slopes), result = pb.realize(
            step(list(map(pb.asarray, values)), arrays(cotangents))
        )
        close((result, slopes), (expected, [x.grad for x in inputs]), dtype)
        if is_module:
            gradients = {name: x.grad for name, x in theirs.named_parameters()}
            close(dict(model.named_parameters()), gradients, dtype)
            close(ours.state_dict(), dict(theirs.state_dict()), dtype)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", ROWS)
def test_rows(name, dtype):
    if name.startswith("Hardsigmoid") and dtype is np.float64:
        pytest.skip("PyTorch's slope is 1/6 rounded to float32")
    with pb.config(compile="never"):
        check(ROWS[name], dtype, lambda f: f, [True, True, True, False])


COMPILED = (
    "Mish-0 Hardswish-0 ELU-0 Embedding-1 pad-3 GroupNorm-0 RMSNorm-0 BatchNorm1d-1 BatchNorm2d-0 "
    "InstanceNorm2d-0 GRU-0 LSTM-1 MultiheadAttention-3 TransformerDecoderLayer-0 BCELoss-0 "
    "BCEWithLogitsLoss-0 NLLLoss-2 GaussianNLLLoss-2 TripletMarginLoss-2"
)


@pytest.mark.parametrize("name", COMPILED.split())
def test_rows_compiled(name):
    check(ROWS[name], np.float32, pb.jit, [True, True, False] if "Norm" in name else [True])


def test_every_public_name_is_compared():
    covered = {row.name for row in ROWS.values()} | {"CTCLoss", "RotaryEmbedding"}
    wrapped = (getattr(getattr(nn, name), "_function", None) for name in covered)
    covered |= {f.__name__ for f in wrapped if f}
    covered |= {"Module", "Parameter", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict"}
    covered |= {"batched_nms", "box_iou", "nms"}  # see test_boxes
    covered |= {"remove_parametrizations", "spectral_norm", "weight_norm"}  # test_parametrizations
    covered |= {"lora", "merge_lora", "quantize"}  # PyTorch lacks them; see test_adapting
    assert set(nn.__all__) - covered == {"init", "scaled_dot_product_attention"}  # see test_torch


@pytest.mark.parametrize("name", [name for name in nn.__all__ if name != "init"])
def test_arguments_have_the_same_order_and_defaults(name):
    theirs = getattr(torch.nn.functional if name.islower() else torch.nn, name, None)
    if not (inspect.isfunction(theirs) or inspect.isfunction(getattr(theirs, "__init__", None))):
        return  # it is written in C++, and shows no signature
    ours, theirs = (
        list(inspect.signature(f if name.islower() else f.__init__).parameters.values())
        for f in (getattr(nn, name), theirs)
    )
    defaults = {p.name: p.default for p in theirs}
    for at, p in enumerate(ours):
        if p.name in defaults and not callable(defaults[p.name]):
            assert p.default == defaults[p.name], p.name
        if p.kind is p.POSITIONAL_OR_KEYWORD and at < len(theirs) and p.name in defaults:
            assert theirs[at].name == p.name or theirs[at].kind is p.KEYWORD_ONLY, p.name


@pytest.mark.parametrize(
    "row",
    [
        Row("Linear", ((90, 200), {})),
        Row("Bilinear", ((30, 8, 200), {})),
        Row("Embedding", ((100, 50, 3), {})),
        Row("LSTM", ((20, 50), {"proj_size": 10})),
        Row("GRUCell", ((20, 70), {})),
        Row("BatchNorm2d", ((5,), {})),
        Row("PReLU", ((5,), {})),
        Row("MultiheadAttention", ((200, 2), {"add_bias_kv": True, "kdim": 20})),
        Row("TransformerEncoderLayer", ((200, 2, 300), {})),
        Row("Transformer", ((200, 2, 1, 1, 300), {})),
    ],
    ids=lambda row: row.name,
)
def test_parameters_start_from_the_same_distributions(row):
    pb.random.seed(0)
    torch.manual_seed(0)
    with pb.config(compile="never"):
        ours = pb.realize(row.build(nn, None).state_dict())
    theirs = row.build(TORCH, None).state_dict()
    assert ours.keys() == theirs.keys()
    for name, x in ours.items():
        assert x.dtype == theirs[name].numpy().dtype
        assert stats.ks_2samp(np.ravel(x), np.ravel(theirs[name])).pvalue > 1e-4, name


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("uniform_", (-1, 3)),
        ("normal_", (1, 0.2)),
        ("trunc_normal_", (1, 2, 0, 2.5)),
        ("xavier_uniform_", (2,)),
        ("xavier_normal_", ()),
        ("kaiming_uniform_", (2,)),
        ("kaiming_normal_", ()),
        ("kaiming_normal_", (0, "fan_out", "tanh")),
        ("kaiming_normal_", (0, "fan_in", "selu")),
        ("orthogonal_", (3,)),
    ],
    ids=str,
)
def test_initialisers(name, settings):
    pb.random.seed(0)
    torch.manual_seed(0)
    ours = getattr(nn.init, name)(pb.zeros((200, 30, 3, 2)), *settings)
    theirs = getattr(torch.nn.init, name)(torch.zeros(200, 30, 3, 2), *settings)
    assert stats.ks_2samp(np.ravel(ours), np.ravel(theirs)).pvalue > 1e-4


def test_containers_give_the_same_names():
    def model(library, zeros):
        shared, root = library.Linear(2, 2), library.Module()
        root.gains = library.ParameterList([zeros(1), library.Parameter(zeros(2))])
        root.named = library.ParameterDict({"a": zeros(3)})
        root.heads = library.ModuleDict({"z": shared, "a": library.BatchNorm1d(2)})
        root.blocks = library.ModuleList([shared, library.ReLU(), library.PReLU()])
        root.blocks.insert(1, library.Sequential(library.LayerNorm(2)))
        del root.blocks[2]
        root.register_buffer("cache", zeros(1), persistent=False)
        return root

    ours, theirs = model(nn, pb.zeros), model(torch.nn, torch.zeros)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for method in ("named_parameters", "named_buffers", "named_modules", "named_children"):
        assert dict(getattr(ours, method)()).keys() == dict(getattr(theirs, method)()).keys()


def test_loading_bfloat16_and_parameters():
    theirs = torch.nn.Linear(3, 2).bfloat16()
    ours = nn.Linear(3, 2)
    ours.load_state_dict(dict(theirs.named_parameters()))
    assert ours.weight.tolist() == theirs.weight.tolist()


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_lengths_act_as_a_packed_sequence(name):
    ours, theirs = pair(Row(name, ((3, 4, 2), {"bidirectional": True, "batch_first": True})))
    x, lengths = torch.randn(3, 5, 3, dtype=torch.float64, requires_grad=True), [2, 5, 1]
    packed, state = theirs(torch.nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))
    y = torch.nn.utils.rnn.pad_packed_sequence(packed, True)[0]
    (y**2).sum().backward()
    close(ours(arrays(x), lengths=lengths), (y, state))
    close(pb.grad(lambda x: pb.sum(ours(x, lengths=lengths)[0] ** 2))(arrays(x)), x.grad)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("layout", ["padded", "joined", "alone"])
def test_ctc(layout, reduction):
    rows, times = [[1, 1, 3], [], [0, 3], [1, 1, 1]], [7, 3, 2, 4]  # the last cannot be aligned
    targets, lengths = np.array([(row + [9] * 3)[:3] for row in rows]), list(map(len, rows))
    x = Draw(7, 4, 4)(np.random.default_rng(0))
    if layout == "joined":
        targets = np.array([label for row in rows for label in row])
    elif layout == "alone":
        x, targets, times, lengths = x[:, 0], targets[0], times[0], lengths[0]

    def loss(library, convert, x):
        log_probs = library.LogSoftmax(-1)(x)
        return library.CTCLoss(2, reduction, True)(
            log_probs, *map(convert, (targets, times, lengths))
        )

    given = torch.tensor(x, requires_grad=True)
    (expected := loss(torch.nn, torch.tensor, given)).sum().backward()
    close(loss(nn, pb.asarray, x), expected)
    slope = pb.grad(lambda x: pb.sum(loss(nn, pb.asarray, x)))
    close((pb.jit(slope) if reduction == "mean" else slope)(x), given.grad)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding(interleaved):
    x, places = torch.randn(2, 3, 5, 8, dtype=torch.float64), torch.randint(99, (2, 5))
    expected = torch.onnx.ops.rotary_embedding(
        x,
        *(
            f(torch.arange(99.0).double()[:, None] * 50 ** -torch.arange(0, 1, 0.25).double())
            for f in (torch.cos, torch.sin)
        ),
        places,
        interleaved=interleaved,
    )
    close(nn.RotaryEmbedding(base=50, interleaved=interleaved)(x.numpy(), places.numpy()), expected)
