"""Real checkpoints against transformers in float32. `make test-models` runs these."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers as hf
from scipy.io import wavfile
from scipy.signal import resample_poly

import pullback as pb

pytestmark = pytest.mark.skipif(
    not os.environ.get("PULLBACK_TEST_MODELS"), reason="these download: run `make test-models`"
)

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The ferry left the harbour at dawn, and by noon the island was in sight.",
    "Yes, but why?",
]
SENTENCE = "I would like a cup of coffee, please."


def assert_agree(ours, theirs):
    theirs = theirs.detach().numpy()
    assert ours.shape == theirs.shape
    error = np.abs(np.asarray(ours) - theirs).max() / np.abs(theirs).max()
    print(f"error {error:.1e} of the scale")
    assert error <= 1e-3


@pytest.mark.parametrize("name", [CHAT, "distilbert/distilgpt2"])
def test_decoders(name):
    theirs = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ours, tokens = pb.models.load(name), [pb.models.load_tokenizer(name).encode(TEXTS[0]).ids]
    assert_agree(ours(tokens), theirs(torch.tensor(tokens)).logits)
    expected = theirs.generate(torch.tensor(tokens), max_new_tokens=60)
    assert ours.generate(tokens, max_new_tokens=60).tolist() == expected.tolist()


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "FacebookAI/roberta-base",
        "google-bert/bert-base-uncased",
    ],
)
def test_encoders(name):
    batch = hf.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    ours = pb.models.load(name)(batch.input_ids.numpy(), batch.attention_mask.numpy())
    assert_agree(ours, hf.AutoModel.from_pretrained(name)(**batch).last_hidden_state)


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_image_classifiers(name):
    torch.manual_seed(0)
    pixels = torch.nn.functional.interpolate(torch.randn(2, 3, 9, 9), 224, mode="bicubic")
    theirs = hf.AutoModelForImageClassification.from_pretrained(name)
    assert_agree(pb.models.load(name)(pixels.numpy()), theirs(pixels).logits)


def test_whisper():
    torch.manual_seed(0)
    features, tokens = (
        torch.randn(1, 80, 3000) / 2,
        torch.tensor([[50258, 50259, 50359, 50363, 440]]),
    )
    theirs = hf.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    ours = pb.models.load("openai/whisper-tiny")(features.numpy(), tokens.numpy())
    assert_agree(ours, theirs(features, decoder_input_ids=tokens).logits)


def words(text):
    return [word.strip(".,!").lower() for word in text.split()]


@pytest.mark.skipif(
    not shutil.which("espeak-ng"), reason="espeak-ng, which speaks, is not installed"
)
def test_whisper_transcribes_speech(tmp_path):
    subprocess.run(
        ["espeak-ng", "-v", "en-us", "-s", "140", "-w", tmp_path / "a.wav", SENTENCE], check=True
    )
    rate, samples = wavfile.read(tmp_path / "a.wav")
    model = pb.models.load("openai/whisper-tiny")
    assert words(model.transcribe(samples, rate)) == words(SENTENCE)

    waveform = resample_poly(samples / 32768, 16_000, rate)
    features = hf.WhisperFeatureExtractor()(waveform, sampling_rate=16_000, return_tensors="pt")
    assert_agree(model.features(samples, rate), features.input_features)
    theirs = hf.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    expected = theirs.generate(features.input_features, return_dict_in_generate=True).sequences
    assert model.generate(features.input_features.numpy()).tolist() == expected.tolist()

    late = np.concatenate([samples, np.zeros(25 * rate, samples.dtype), samples])  # across 30 s
    assert words(model.transcribe(np.column_stack([late, late]), rate)) == 2 * words(SENTENCE)


def test_the_command_answers():
    command = [sys.executable, "-m", "pullback", "generate", CHAT, "What is the capital of Italy?"]
    done = subprocess.run([*command, "-n", "20"], capture_output=True, text=True, check=True)
    assert "Rome" in done.stdout and "tokens a second" in done.stderr
