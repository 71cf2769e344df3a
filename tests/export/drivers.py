"""Programs in C, JavaScript and Python that call an export, and print its results' bytes."""

import json
import pickle
import re
import subprocess
import sys

import numpy as np
from hosts import HERE, find_libraries

HOSTED = """
#include <stdio.h>
#include <stdlib.h>
#define print(text) fputs(text, stdout)
"""
BARE = """
void print(const char *text);
static char heap[1 << 21] __attribute__((aligned(8))), *top = heap;
#define malloc(size) ((top += ((size) + 7) / 8 * 8) - ((size) + 7) / 8 * 8)
#define free(pointer)
"""
HEAD = """
#include <string.h>
#include "NAME.h"
SYSTEM
static NAME_context context;
static void show(const void *array, size_t size) {
    for (const unsigned char *p = (const unsigned char *)array; size--; p++) {
        char text[] = {"0123456789abcdef"[*p >> 4], "0123456789abcdef"[*p & 15], 0};
        print(text);
    }
    print("\\n");
}
#define check(call) if (call) return print(context.message), 1
int main(void) {
    NAME_layout layout;
"""


def _write_call(header, specs, arrays, results):
    """Each array has a block of its own, of just its size."""
    pairs = (zip(spec.shape, x.shape, strict=True) for spec, x in zip(specs, arrays, strict=True))
    sizes = "".join(
        {name: f"{n}, " for pair in pairs for name, n in pair if type(name) is str}.values()
    )
    types = re.findall(r"(\w+) \*\w+(?:,|\);) /\* (?:in|out)", header)
    yield f"{{ check(NAME_measure(&context, {sizes}&layout));"
    yield "context.workspace_bytes = layout.workspace_bytes;"
    yield "context.workspace = malloc(context.workspace_bytes);"
    for at, (x, type_) in enumerate(zip([*arrays, *results], types, strict=True)):
        yield f"{type_} *a{at} = ({type_} *)malloc({x.nbytes});"
    for at, x in enumerate(arrays):
        yield f"static const unsigned char b{at}[] = {{{str(list(x.tobytes()))[1:-1]}}};"
        yield f"memcpy(a{at}, b{at}, {x.nbytes});"
    yield f"check(NAME_run(&context, {sizes}{', '.join(f'a{at}' for at in range(len(types)))}));"
    yield from (f"show(a{at}, {x.nbytes});" for at, x in enumerate(results, len(arrays)))
    yield from (f"free(a{at});" for at in range(len(types)))
    yield "free(context.workspace); }"


def write_c(path, specs, calls, wanted, system=HOSTED):
    """Gives the arguments for a compiler."""
    header, lines = path.with_suffix(".h").read_text(), [HEAD.replace("SYSTEM", system)]
    if "_STATE_BYTES" in header:
        lines += [
            f"context.state = malloc({path.stem.upper()}_STATE_BYTES); check(NAME_reset(&context));"
        ]
    if has_pool := "_start(" in header:
        lines += ["static NAME_pool pool; NAME_start(context.pool = &pool);"]
    for arrays, results in zip(calls, wanted, strict=True):
        lines += _write_call(header, specs, arrays, results)
    lines += [*["NAME_stop(&pool);"] * has_pool, "free(context.state); return 0; }"]
    (source := path.with_suffix(".c")).write_text("\n".join(lines).replace("NAME", path.stem))
    return [source, path, *find_libraries(header), "-o", path.with_suffix("")]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout + done.stderr


def parse(output, wanted):
    flat = [x for results in wanted for x in results]
    pairs = zip(output.splitlines(), flat, strict=True)
    return [np.frombuffer(bytes.fromhex(line), x.dtype).reshape(x.shape) for line, x in pairs], flat


def run_in_node(path, calls):
    given = (
        [
            [
                f"{'Big' * (x.dtype.kind == 'i')}{x.dtype.name.title()}Array",
                x.shape,
                x.tobytes().hex(),
            ]
            for x in xs
        ]
        for xs in calls
    )
    lines = "\n".join(json.dumps([path.with_suffix(".mjs").as_uri(), x]) for x in given)
    answers = map(json.loads, run("node", HERE / "serve.mjs", input=lines).splitlines())
    return "\n".join(
        x[1] for xs, answer in zip(calls, answers, strict=True) for x in answer[len(xs) :]
    )


ON_ONNXRUNTIME = """
import pickle, sys
sys.modules["pullback"] = None
import onnxruntime
onnxruntime.set_default_logger_severity(3)
session = onnxruntime.InferenceSession(sys.argv[1])
for arrays in pickle.loads(bytes.fromhex(input())):
    for x in session.run(None, dict(zip((x.name for x in session.get_inputs()), arrays))):
        print(x.tobytes().hex())
"""


def run_on_onnxruntime(path, calls):
    return run(sys.executable, "-c", ON_ONNXRUNTIME, path, input=pickle.dumps(calls).hex())
