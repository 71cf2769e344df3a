"""Real checkpoints against transformers in float32. `make test-models` runs these."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import save_file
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
        "sentence-transformers/all-mpnet-base-v2",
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


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "SequenceClassification"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "SequenceClassification"),
        ("facebook/bart-large-mnli", "SequenceClassification"),
        ("dslim/bert-base-NER", "TokenClassification"),
        ("distilbert/distilbert-base-cased-distilled-squad", "QuestionAnswering"),
    ],
)
def test_tasks(name, kind):
    batch = hf.AutoTokenizer.from_pretrained(name)(TEXTS, TEXTS[::-1], return_tensors="pt")
    assert pb.models.load_tokenizer(name).encode(*TEXTS).ids == batch.input_ids[0].tolist()
    expected = getattr(hf, f"AutoModelFor{kind}").from_pretrained(name)(**batch)
    for ours, theirs in zip(
        pb.tree.leaves(pb.models.load(name)(**batch)), expected.values(), strict=False
    ):
        assert_agree(ours, theirs)


def test_sentence_embeddings():
    name = "sentence-transformers/all-mpnet-base-v2"
    model, tokenize = hf.AutoModel.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)
    means = torch.cat([model(**tokenize(x, return_tensors="pt"))[0].mean(1) for x in TEXTS])
    assert_agree(pb.models.load(name).embed(TEXTS), torch.nn.functional.normalize(means))


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_translation(name):
    prompts = [f"translate English to German: {text}" for text in TEXTS]
    batch = hf.AutoTokenizer.from_pretrained(name)(prompts, padding=True, return_tensors="pt")
    ours, theirs = pb.models.load(name), hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    for beams in (1, 4):
        expected = theirs.generate(**batch, max_new_tokens=40, num_beams=beams)
        expected[(expected == 1).cumsum(1) > 1] = 0  # its beams take a pad token of 0 for none
        assert (
            ours.generate(**batch, max_new_tokens=40, num_beams=beams).tolist() == expected.tolist()
        )
    logits = theirs(**batch, decoder_input_ids=expected).logits
    assert_agree(ours(**batch, decoder_input_ids=expected), logits)


def test_dinov2():
    torch.manual_seed(0)
    pixels = torch.nn.functional.interpolate(torch.randn(2, 3, 9, 9), 224, mode="bicubic")
    theirs = hf.AutoModel.from_pretrained(name := "facebook/dinov2-small")
    assert_agree(pb.models.load(name)(pixel_values=pixels), theirs(pixels).last_hidden_state)


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_timm(name):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    pixels = torch.nn.functional.interpolate(torch.randn(2, 3, 9, 9), 224, mode="bicubic")
    theirs = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    assert_agree(pb.models.load(name)(pixels), theirs(pixels))


@pytest.mark.parametrize("name", ["resnet26d", "resnet18d", "resnext50_32x4d", "wide_resnet50_2"])
def test_variants_of_timm(tmp_path, name):
    timm = pytest.importorskip("timm")
    theirs = timm.create_model(name, num_classes=3, zero_init_last=False).eval()
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": name}))
    assert_agree(pb.models.load(tmp_path)(pixels := torch.randn(1, 3, 70, 50)), theirs(pixels))


def test_wav2vec2():
    torch.manual_seed(0)
    samples, name = torch.randn(2, 20_000), "facebook/wav2vec2-base-960h"
    theirs = hf.AutoModelForCTC.from_pretrained(name)
    assert_agree(pb.models.load(name)(input_values=samples), theirs(samples).logits)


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

    timed = theirs.generate(features.input_features, return_timestamps=True)[0].tolist()
    assert (
        model.generate(features.input_features, return_timestamps=True).tolist()[0][3:-1] == timed
    )
    starts, ends, texts = zip(*model.transcribe(late, rate, return_timestamps=True), strict=True)
    assert words(" ".join(texts)) == 2 * words(SENTENCE)
    assert starts[0] < ends[0] < 5 and 20 < starts[-1] < ends[-1] <= len(late) / rate + 0.01

    spelt = pb.models.load("facebook/wav2vec2-base-960h").transcribe(samples, rate)
    assert len(set(words(spelt)) & set(words(SENTENCE))) >= 4  # the voice is a robot's


def test_the_command_answers():
    command = [sys.executable, "-m", "pullback", "generate", CHAT, "What is the capital of Italy?"]
    done = subprocess.run([*command, "-n", "20"], capture_output=True, text=True, check=True)
    assert "Rome" in done.stdout and "tokens a second" in done.stderr
