"""Real ONNX files agree with onnxruntime, and can be trained. This downloads a 90 MB model."""

import io

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

import pullback as pb
from pullback import nn, optim


@pytest.fixture(scope="module")
def path():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def tokens(batch, length, words=30000):
    rng = np.random.default_rng(length)
    mask = (np.arange(length) < rng.integers(1, length + 1, (batch, 1))).astype(np.int64)
    ids = rng.integers(1, words, (batch, length)) * mask
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "token_type_ids": rng.integers(0, 2, ids.shape),
    }


def test_minilm_agrees_at_all_sizes(path):
    model, session = pb.onnx.load(path), onnxruntime.InferenceSession(path)
    jitted, compiled = pb.jit(model), pb.compile(model, *model.input_specs.values())
    for turn, sizes in enumerate([(2, 9), (3, 17), (1, 1), (8, 40), (1, 512), (5, 5)]):
        inputs = tokens(*sizes)
        (expected,) = session.run(None, inputs)
        with pb.profile() as profile:
            for (result,) in (jitted(**inputs), compiled(*inputs.values())):
                np.testing.assert_allclose(result, expected, atol=1e-4)
        assert turn < 2 or profile.traces == 0
    np.testing.assert_allclose(model(**inputs)[0], expected, atol=1e-4)


def test_minilm_is_fine_tuned(path):
    model, inputs, labels = pb.onnx.load(path), tokens(4, 12), np.arange(4)
    optimizer = optim.AdamW(model, lr=1e-4)

    def loss(model):
        return nn.cross_entropy(model(**inputs)[0][:, 0, :4], labels)

    @pb.jit
    def step():
        value, grads = pb.value_and_grad(loss)(model)
        optimizer.step(grads)
        return value, grads

    first, grads = step()
    # The file was exported from these weights, and keeps the names of some.
    twin = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    hidden = twin(**{name: torch.from_numpy(x) for name, x in inputs.items()})[0]
    torch.nn.functional.cross_entropy(hidden[:, 0, :4], torch.from_numpy(labels)).backward()
    ours = dict(grads.state_dict())
    shared = {name: x.grad.numpy() for name, x in twin.named_parameters() if name in ours}
    assert len(shared) > 60
    for name, expected in shared.items():
        np.testing.assert_allclose(ours[name], expected, atol=1e-3 * abs(expected).max() + 1e-7)
    assert [step()[0].item() for _ in range(3)][-1] < first.item() - 0.05


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.LlamaConfig(
            vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
            num_attention_heads=4, num_key_value_heads=2,
        )  # fmt: skip
        self.inner = transformers.LlamaForCausalLM(config)

    def forward(self, x):
        return self.inner(x, attention_mask=torch.ones_like(x), use_cache=False)[0]


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(100, 8)
        self.layers = torch.nn.LSTM(8, 8, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.layers(self.words(x))[0]


class UNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = (
            torch.nn.Conv2d(1, 4, 3, padding=1),
            torch.nn.ConvTranspose2d(12, 2, 4, 2),
        )

    def forward(self, x):
        f = torch.nn.functional
        fine = self.down(x[None, None] / 100)
        coarse = f.max_pool2d(fine, 2)
        smooth = f.interpolate(coarse, size=fine.shape[2:], mode="bilinear")
        blocks = f.interpolate(coarse, scale_factor=2.0, recompute_scale_factor=True)
        blocks = f.pad(
            blocks, (0, fine.shape[3] - blocks.shape[3], 0, fine.shape[2] - blocks.shape[2])
        )
        return self.up(torch.cat([fine, smooth, blocks], 1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "opset"), [(Decoder, 17), (Recurrent, 11), (UNet, 11), (UNet, 18)]
)
def test_what_pytorch_exports(kind, opset):
    torch.manual_seed(0)
    twin, file = kind().eval(), io.BytesIO()
    torch.onnx.export(
        twin, (torch.randint(100, (2, 6)),), file, dynamo=False, opset_version=opset,
        input_names=["x"], dynamic_axes={"x": {0: "rows", 1: "columns"}},
    )  # fmt: skip
    model = pb.jit(pb.onnx.load(file.getvalue()))
    for turn, shape in enumerate([(4, 8), (6, 12), (5, 9), (8, 7)]):
        x = torch.randint(100, shape)
        with pb.profile() as profile:
            np.testing.assert_allclose(model(x.numpy())[0], twin(x).detach(), atol=1e-5)
        assert turn < 2 or profile.traces == 0
