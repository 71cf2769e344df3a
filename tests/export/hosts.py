"""Running exported programs on NumPy arrays: through the C ABI, in node, and on onnxruntime."""

import atexit
import ctypes
import functools
import json
import math
import re
import subprocess
from pathlib import Path

import ml_dtypes  # noqa: F401 (it lets NumPy read "bfloat16")
import numpy as np

import pullback as pb

HERE = Path(__file__).parent


class CallError(Exception):
    """The message of an exported program that failed."""


class Context(ctypes.Structure):
    _fields_ = (
        ("workspace", ctypes.c_void_p),
        ("workspace_bytes", ctypes.c_size_t),
        ("state", ctypes.c_void_p),
        ("weights", ctypes.c_void_p),
        ("weights_bytes", ctypes.c_size_t),
        ("pool", ctypes.c_void_p),
        ("message", ctypes.c_char * 256),
    )


def find_libraries(header):
    return re.search(r"Link with: (.*) \*/", header)[1].split()


def pointer(array):
    return ctypes.c_void_p(array.ctypes.data)


class Library:
    """It knows only what the header says. The workspace starts dirty, between two canaries."""

    def __init__(self, path):
        self.header, shared = path.with_suffix(".h").read_text(), path.with_suffix(".so")
        whole = "-Wl,--whole-archive", path, "-Wl,--no-whole-archive", "-Wl,--no-undefined"
        command = "cc", "-shared", "-o", shared, *whole, *find_libraries(self.header)
        subprocess.run(command, check=True)
        self.code, self.name = ctypes.CDLL(shared), re.search(r"int (\w+)_run\(", self.header)[1]
        declaration = re.search(r"_run\((.*?\);[^\n]*)", self.header, re.DOTALL)[1]
        self.sizes = re.findall(r"int64_t (\w+)[,)]", declaration)
        pattern = r"\*(\w+)(?:,|\);) /\* (in|out|in, out): (room for )?(\w+)((?:\[.*?\])*)"
        self.arrays = re.findall(pattern, declaration)
        self.fields = re.findall(r"int64_t (\w+)\[(\d+)\];", self.header.partition("_layout {")[2])
        self.context = Context()
        if (weights := path.with_suffix(".weights")).exists():
            self.weights = np.fromfile(weights, np.int64)
            self.context.weights, self.context.weights_bytes = (
                pointer(self.weights), self.weights.nbytes,
            )  # fmt: skip
        if found := re.search(r"_STATE_BYTES (\d+)", self.header):
            self.state = np.empty(int(found[1]) // 8 + 1, np.int64)
            self.context.state = pointer(self.state)
            self.call("reset")

    def call(self, name, *args):
        if getattr(self.code, f"{self.name}_{name}")(ctypes.byref(self.context), *args):
            raise CallError(self.context.message.decode())

    def __call__(self, *inputs, **sizes):
        for (*_, shape), x in zip(self.arrays, inputs, strict=False):
            sizes = dict(zip(re.findall(r"\[(.*?)\]", shape), x.shape, strict=True)) | sizes
        given = [ctypes.c_int64(sizes[name]) for name in self.sizes]
        layout = np.zeros(1 + sum(int(rank) for _, rank in self.fields), np.int64)
        self.call("measure", *given, pointer(layout))
        size, *rest = layout.tolist()
        shapes = {name: [rest.pop(0) for _ in range(int(rank))] for name, rank in self.fields}
        outputs = {
            name: np.empty(shapes.get(name) or list(map(int, re.findall(r"\d+", shape))), dtype)
            for name, _, _, dtype, shape in self.arrays[len(inputs) :]
        }
        workspace = np.full(size + 128, 0xA5, np.uint8)
        self.context.workspace, self.context.workspace_bytes = pointer(workspace[64:]), size
        self.call("run", *given, *map(pointer, (*inputs, *outputs.values())))
        assert (workspace[:64] == 0xA5).all() and (workspace[-64:] == 0xA5).all()
        for name in (x[0] for x in self.arrays if x[2]):
            shape = outputs.pop(f"{name}_shape")
            outputs[name] = outputs[name].ravel()[: math.prod(shape)].reshape(shape)
        return list(outputs.values())


@functools.cache
def _start_node():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(["node", HERE / "serve.mjs"], text=True, **pipes)
    atexit.register(process.communicate)
    return process


class Wasm:
    def __init__(self, path):
        self.path = path.with_suffix(".mjs")
        self.arrays = json.loads(re.search("const program = (.*);", self.path.read_text())[1])[
            "arrays"
        ]

    def __call__(self, *inputs, **sizes):
        pairs = zip(inputs, self.arrays, strict=False)
        given = [[about["type"], x.shape, x.tobytes().hex()] for x, about in pairs]
        print(
            json.dumps([self.path.as_uri(), given]), file=(node := _start_node()).stdin, flush=True
        )
        if type(answer := json.loads(node.stdout.readline())) is str:
            raise CallError(answer)
        types = (x["dtype"] for x in self.arrays if not x["isShape"])
        pairs = zip(answer, types, strict=True)
        found = [np.ndarray(shape, dtype, bytes.fromhex(text)) for (shape, text), dtype in pairs]
        for x, new, about in zip(inputs, found, self.arrays, strict=False):
            if about["isWritten"]:
                x[...] = new
        return found[len(inputs) :]


class Onnx:
    def __init__(self, path):
        import onnx
        import onnxruntime

        onnx.checker.check_model(path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        self.session = onnxruntime.InferenceSession(path, options)
        self.notes = [x.doc_string for x in onnx.load(path, load_external_data=False).graph.output]

    def __call__(self, *inputs, **sizes):
        from onnxruntime import OrtValue

        def convert(x):
            if x.dtype.name == "bfloat16":
                return OrtValue.ortvalue_from_numpy_with_onnx_type(x.view(np.uint16), 16)
            parts = np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x
            return OrtValue.ortvalue_from_numpy(parts)

        def read(value, note):
            if value.element_type() == 16:
                content = ctypes.string_at(value.data_ptr(), 2 * math.prod(value.shape()))
                return np.ndarray(value.shape(), "bfloat16", content)
            x = value.numpy().copy()
            return x.view(f"c{2 * x.itemsize}")[..., 0] if "complex" in note else x

        names = [x.name for x in self.session.get_inputs()]
        try:
            found = self.session.run_with_ort_values(
                None, dict(zip(names, map(convert, inputs), strict=True))
            )
        except Exception as error:
            raise CallError(str(error)) from None
        outputs = dict(
            zip(
                (x.name for x in self.session.get_outputs()),
                map(read, found, self.notes),
                strict=True,
            )
        )
        for name, x in zip(names, inputs, strict=True):
            if f"new_{name}" in outputs:
                x[...] = outputs.pop(f"new_{name}")
        return list(outputs.values())


HOSTS = {"a": Library, "wasm": Wasm, "onnx": Onnx}


def export(path, f, *specs, **options):
    """What runs the export. It takes and gives the leaves."""
    pb.export(path, f, *specs, **options)
    return HOSTS[path.suffix[1:]](path)
