"""Time two speech models in ONNX under `pb.jit`, beside onnxruntime.

    python benchmarks/onnx_speech.py SILERO.onnx

The argument is `silero_vad.onnx`, from the `silero-vad` package. The piper voice is downloaded.
Aims: silero level with onnxruntime, and under a second for the voice's second length.
"""

import argparse
import statistics
import tempfile
import time

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from run import agree

import pullback as pb

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def make_runners(path: str) -> dict:
    """Functions from a dict of inputs to a list of NumPy outputs."""
    session, model = onnxruntime.InferenceSession(path), pb.jit(pb.onnx.load(path))
    return {
        "onnxruntime": lambda inputs: session.run(None, inputs),
        "pullback": lambda inputs: [np.asarray(x) for x in model(**inputs)],
    }


def listen(run, chunks: np.ndarray) -> tuple[float, np.ndarray]:
    """The median time of a chunk, and the probabilities of speech."""
    state, times, found = np.zeros((2, 1, 128), np.float32), [], []
    for chunk in chunks:
        start = time.perf_counter()
        speech, state = run({"input": chunk, "state": state, "sr": np.array(16000)})
        times.append(time.perf_counter() - start)
        found.append(speech)
    return statistics.median(times), np.array(found)


def time_detector(path: str) -> None:
    chunks = np.random.default_rng(0).normal(0, 0.1, (1000, 1, 576)).astype(np.float32)
    runners, best, answers = make_runners(path), {}, {}
    for library in [*runners] * 3:
        time.sleep(0.5)  # until the other's threads stop spinning
        seconds, answers[library] = listen(runners[library], chunks)
        best[library] = min(seconds, best.get(library, np.inf))
    assert agree(answers["pullback"], answers["onnxruntime"])
    theirs, ours = best.values()
    print(
        f"silero, microseconds: {theirs * 1e6:.0f} and ours {ours * 1e6:.0f}, {theirs / ours:.2f}x"
    )


def time_voice() -> None:
    runners, rng = make_runners(hf_hub_download(*VOICE)), np.random.default_rng(0)
    for length in (41, 67, 53):
        inputs = {"input": rng.integers(1, 120, (1, length)), "input_lengths": np.array([length])}
        inputs["scales"], seconds, sounds = np.float32([0, 1, 0]), [], []  # without noise
        for run in runners.values():
            time.sleep(0.5)
            start = time.perf_counter()
            sounds.append(run(inputs)[0])
            seconds.append(time.perf_counter() - start)
        assert agree(*sounds)
        print(f"piper, {length} phonemes, seconds: {seconds[0]:.2f} and ours {seconds[1]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("silero")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache, pb.config(cache_dir=cache):
        time_detector(options.silero)
        time_voice()


if __name__ == "__main__":
    main()
