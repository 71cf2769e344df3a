"""Exported programs: a library beside `jit`, WebAssembly beside onnxruntime-web, and our ONNX
transformer beside PyTorch's on onnxruntime.

    python benchmarks/export.py [library] [start] [web] [onnx] [--web FOLDER]

FOLDER is where `npm install onnxruntime-web` was run. A ratio is the peer's time over ours, from
the best of rounds that take turns.
"""

import argparse
import ctypes
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import pullback as pb
from pullback._support.options import options as defaults

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/export"))
import drivers
from hosts import export, pointer
from shipped import LAYERS, draw, make

AIMS = {"library": 1 / 1.1, "web": 1, "onnx": 1 / 1.15}
WEB = """
import { createRequire } from "node:module";
import { readFileSync } from "node:fs";
const [folder, stem, shape] = JSON.parse(process.argv[1]);
const ort = createRequire(folder + "/")("onnxruntime-web");
ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(readFileSync(stem + ".onnx"));
const model = await (await import(stem + ".mjs")).default();
const data = Float32Array.from({ length: shape.reduce((a, b) => a * b) }, (_, i) => Math.sin(i));
const feeds = { [session.inputNames[0]]: new ort.Tensor(data, shape) };
const peer = async () => (await session.run(feeds)).result;
const calls = [peer, async () => model.run({ data, shape })];
const [theirs, ours] = await Promise.all(calls.map((f) => f())), best = [Infinity, Infinity];
if (!ours.data.every((x, i) => Math.abs(x - theirs.data[i]) < 1e-4)) throw Error("they differ");
for (let turn = 0; turn < 30; turn++) {
  let count = 0;
  const start = performance.now();
  for (; performance.now() - start < 50; count++) await calls[turn % 2]();
  best[turn % 2] = Math.min(best[turn % 2], (performance.now() - start) / count / 1e3);
}
console.log(JSON.stringify(best));
"""


def compare(*calls):
    """Each round starts with a pause, in which the other side's threads stop spinning."""
    best = [np.inf] * len(calls)
    for _ in range(8):
        for at, call in enumerate(calls):
            time.sleep(0.003)
            start, count = time.perf_counter(), 0
            while (spent := time.perf_counter() - start) < 0.05 or not count:
                call()
                count += 1
            best[at] = min(best[at], spent / count)
    return best


def report(kind, title, theirs, ours):
    verdict = "" if theirs / ours >= AIMS[kind] else "  short"
    print(
        f"{kind:8}{title:34}{theirs * 1e3:9.3f}{ours * 1e3:9.3f} ms {theirs / ours:6.2f}{verdict}",
        flush=True,
    )


def list_library_cases():
    tokens = lambda *shape: [np.arange(np.prod(shape)).reshape(shape) % 50]  # noqa: E731
    yield "mlp", {}, [[draw(n, 784)] for n in (1, 32, 1000)]
    yield "cnn", {}, [[draw(n, 1, 28, 28)] for n in (1, 64)]
    yield "transformer", {"width": 256, "depth": 4}, [tokens(1, 16), tokens(1, 200), tokens(8, 64)]
    yield "simulation", {}, [[draw(500, dtype=float), np.array(0.3), np.array(20)]]
    yield "training", {}, [[draw(n, 20), np.arange(n) % 3] for n in (32, 4000)]


def time_library(folder, _):
    """`jit` has a program for each size. The library has one for all."""
    for name, options, calls in list_library_cases():
        f, specs, _ = make(name, **options)
        threads = defaults.threads
        host = export(folder / f"{name}.a", f, *specs, target="native", threads=threads)
        if threads > 1:
            host.context.pool = ctypes.addressof(pool := (ctypes.c_int64 * (64 + 48 * threads))())
            getattr(host.code, f"{name}_start")(pool)
        for arrays in calls:
            pairs = (zip(s.shape, x.shape, strict=True) for s, x in zip(specs, arrays, strict=True))
            sizes = {
                key: ctypes.c_int64(n) for pair in pairs for key, n in pair if type(key) is str
            }
            results, tensors, jitted = host(*arrays), list(map(pb.asarray, arrays)), pb.jit(f)
            host.context.workspace = pointer(
                workspace := np.empty(host.context.workspace_bytes, np.uint8)
            )
            arguments = (
                ctypes.byref(host.context),
                *sizes.values(),
                *map(pointer, (*arrays, *results)),
            )
            run = getattr(host.code, f"{name}_run")
            assert run(*arguments) == 0 and workspace.size
            times = compare(lambda: pb.realize(jitted(*tensors)), lambda: run(*arguments))  # noqa: B023
            report("library", f"{name} {arrays[0].shape}", *times)
        if threads > 1:
            getattr(host.code, f"{name}_stop")(pool)


def time_start(folder, _):
    f, specs, calls = make("mlp")
    pb.export(path := folder / "mlp.a", f, *specs, external_weights=True)
    size = path.stat().st_size
    pb.export(path, f, *specs)
    drivers.run("cc", "-O2", *drivers.write_c(path, specs, calls[:1], [[draw(1, 10)]]))
    times = []
    for _ in range(30):
        start = time.perf_counter()
        subprocess.run(path.with_suffix(""), stdout=subprocess.DEVNULL, check=True)
        times.append(time.perf_counter() - start)
    print(f"an MLP's code has {size:,} bytes (aim: 100,000), and its whole process takes", end=" ")
    print(f"{statistics.median(times) * 1e3:.1f} ms (aim: 10)")


def time_web(folder, options):
    """Both have one thread. The peer runs PyTorch's export of the same model."""
    import torch

    for name, batches in ("mlp", (1, 8, 64)), ("cnn", (1, 16)):
        f, specs, _ = make(name)
        pb.export(folder / f"{name}.wasm", f, *specs)
        twin = LAYERS[name](torch.nn).eval()
        twin.load_state_dict({key: torch.tensor(np.array(x)) for key, x in f.state_dict().items()})
        example, names = (torch.zeros(2, *specs[0].shape[1:]),), {"output_names": ["result"]}
        path, axes = folder / f"{name}.onnx", ({0: "batch"},)
        torch.onnx.export(
            twin, example, path, dynamic_shapes=axes, external_data=False, verbose=False, **names
        )
        for batch in batches:
            given = [
                str(options.web.resolve()),
                str(folder / name),
                shape := (batch, *specs[0].shape[1:]),
            ]
            output = drivers.run("node", "--input-type=module", "-e", WEB, json.dumps(given))
            report("web", f"{name} {shape}", *json.loads(output))


def build_encoder(nn, is_causal):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(1000, 256), nn.Linear(256, 1000)
            self.layers = nn.ModuleList(
                nn.ModuleList(
                    [
                        nn.LayerNorm(256),
                        nn.Linear(256, 768),
                        nn.Linear(256, 256),
                        nn.LayerNorm(256),
                        nn.Linear(256, 1024),
                        nn.GELU(),
                        nn.Linear(1024, 256),
                    ]
                )
                for _ in range(4)
            )

        def forward(self, tokens):
            x, attend = (
                self.embedding(tokens),
                getattr(nn, "functional", nn).scaled_dot_product_attention,
            )
            for norm, project, mix, renorm, up, gelu, down in self.layers:
                heads = project(norm(x)).reshape((*tokens.shape, 12, 64)).swapaxes(1, 2)
                y = attend(heads[:, :4], heads[:, 4:8], heads[:, 8:], is_causal=is_causal)
                x = x + mix(y.swapaxes(1, 2).reshape(x.shape))
                x = x + down(gelu(up(renorm(x))))
            return self.head(x)

    return Encoder().eval()


def time_onnx(folder, _):
    """PyTorch counts with the better of its two exporters."""
    import onnxruntime
    import torch

    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    for is_causal in (False, True):
        theirs, ours = (build_encoder(x.nn, is_causal) for x in (torch, pb))
        ours.load_state_dict({key: x.numpy() for key, x in theirs.state_dict().items()})
        paths, axes = (
            [folder / f"{x}.onnx" for x in ("dynamo", "script", "ours")],
            {0: "batch", 1: "length"},
        )
        common = {
            "args": (torch.zeros((2, 9), dtype=torch.int64),),
            "input_names": ["tokens"],
            "verbose": False,
        }
        torch.onnx.export(theirs, f=paths[0], dynamic_shapes=(axes,), **common)
        torch.onnx.export(theirs, f=paths[1], dynamic_axes={"tokens": axes}, dynamo=False, **common)
        pb.export(paths[2], ours, pb.Spec(("batch", "length"), pb.int64))
        sessions = [onnxruntime.InferenceSession(path, settings) for path in paths]
        for shape in (1, 16), (1, 256), (8, 64):
            feeds = {"tokens": np.arange(np.prod(shape)).reshape(shape)}
            calls = [lambda x=x, feeds=feeds: x.run(None, feeds)[0] for x in sessions]
            np.testing.assert_allclose(calls[2](), calls[0](), atol=1e-4)
            *peers, own = compare(*calls)
            report("onnx", f"{'causal ' * is_causal}transformer {shape}", min(peers), own)


def main():
    kinds = {"library": time_library, "start": time_start, "web": time_web, "onnx": time_onnx}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=", ".join(kinds))
    parser.add_argument("--web", type=Path, help="a folder with node_modules/onnxruntime-web")
    options = parser.parse_args()
    for kind in options.kinds or [x for x in kinds if x != "web" or options.web]:
        with tempfile.TemporaryDirectory() as folder:
            kinds[kind](Path(folder), options)


if __name__ == "__main__":
    main()
