"""The C header of an exported library. It holds only identifiers and numbers of the user's."""

from collections.abc import Iterator

from pullback._export.native import interface, threads
from pullback._export.native.interface import CParameter, Interface
from pullback._export.native.library import Library
from pullback._export.rewrites import describe_condition
from pullback._ir.origins import format_formula
from pullback._ir.sizes import Shape
from pullback._support.dtypes import HALF, KIND, DType, real_of

_OPENING = """\
/* {name}: made by pullback for {triple}. Link with: {libraries} */
#ifndef {NAME}_PULLBACK_H
#define {NAME}_PULLBACK_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* What the functions return. After a failure, the context's message says why. */
enum {{
    {NAME}_OK = {interface.OK},
    {NAME}_BAD_SIZE = {interface.BAD_SIZE}, /* a size is out of range */
    {NAME}_BAD_MEMORY = {interface.BAD_MEMORY}, /* memory is missing, too small or not aligned */
    {NAME}_FAILED_CHECK = {interface.FAILED_CHECK} /* an index or a value is refused */
}};
"""
_POOL = """\
/* Up to {threads} threads, the caller's among them. It must not move while they run. */
typedef struct {name}_pool {{
    int64_t opaque[{words}];
}} {name}_pool;

/* Starts the threads, and returns how many there are. */
int {name}_start({name}_pool *pool);
/* Ends them. No call may be using the pool. */
void {name}_stop({name}_pool *pool);
"""
_CONTEXT = """\
/* The memory of a call. Start from zeros. Calls that run at once need a context each. */
typedef struct {name}_context {{
    /* Scratch memory, whose size {name}_measure gives. {allocates} */
    void *workspace;
    size_t workspace_bytes;
    /* {state} */
    void *state;
    /* {weights} */
    const void *weights;
    size_t weights_bytes;
    /* {pool} */
    {pool_type} *pool;
    char message[{interface.MESSAGE_BYTES}];
}} {name}_context;
"""
_LAYOUT = """\
/* The workspace that a call needs, and the shape of each array. */
typedef struct {name}_layout {{
    int64_t workspace_bytes;
{fields}}} {name}_layout;
"""
_RESET = """\
/* Gives the state the values that it had at export. It holds no pointers, so a copy of its bytes
   can be stored. */
int {name}_reset({name}_context *context);
"""
_CLOSING = """\
#ifdef __cplusplus
}
#endif
#endif
"""


def _spell_type(dtype: DType) -> str:
    if KIND[dtype] in "fc" and dtype not in HALF:
        return "float" if real_of(dtype).itemsize == 4 else "double"
    return f"{'u' * (KIND[dtype] != 'i')}int{8 * dtype.itemsize}_t"


def _spell_shape(shape: Shape) -> str:
    return "".join(f"[{format_formula(size).replace('//', '/')}]" for size in shape)


def _describe(abi: Interface, at: int) -> str:
    x: CParameter = abi.parameters[at]
    note = {"b": ", each 0 or 1", "c": ", as pairs of parts"}.get(KIND[x.port.dtype], "")
    note += ", as bits" * (x.port.dtype in HALF)
    note += f"; packed, in the shape that {x.port.name}_shape gets" * (at in abi.varying)
    role = "out" if not x.is_input else "in, out" if x.is_written else "in"
    room = "room for " * (at in abi.varying)
    return f"{role}: {room}{x.port.dtype}{_spell_shape(x.port.shape)}{note}"


def _declare(name: str, parameters: list[tuple[str, str]]) -> str:
    ends = [*[","] * (len(parameters) - 1), ");"]
    lines = (
        f"    {text}{end}{f' /* {note} */' * bool(note)}"
        for (text, note), end in zip(parameters, ends, strict=True)
    )
    return "\n".join([f"int {name}(", *lines, ""])


def _list_constants(abi: Interface, library: Library) -> Iterator[str]:
    sizes = {"WORKSPACE": library.workspace_bytes}
    sizes["STATE"] = abi.state_bytes if abi.captured.has_state else None
    sizes["WEIGHTS"] = abi.weights_bytes if abi.is_external else None
    for what, size in sizes.items():
        if size is not None:
            yield f"#define {abi.name.upper()}_{what}_BYTES {size}\n"


def _write_context(abi: Interface) -> str:
    name, has_pool, unused = abi.name, abi.target.threads > 1, "This program does not use"
    state = (
        f"{name.upper()}_STATE_BYTES, aligned to 8, that {name}_reset fills and each call updates."
    )
    weights = "The contents of the .weights file, aligned to 8 bytes."
    return _CONTEXT.format(
        name=name,
        interface=interface,
        allocates="If null, each call allocates its own."
        if abi.target.is_hosted
        else "It is required.",
        state=state if abi.captured.has_state else f"{unused} state.",
        weights=weights if abi.is_external else f"{unused} these two: its weights are built in.",
        pool="If null, the caller's thread does all." if has_pool else f"{unused} threads.",
        pool_type=f"{name}_pool" if has_pool else "void",
    )


def _list_functions(abi: Interface, library: Library) -> Iterator[str]:
    name, sizes = abi.name, [(f"int64_t {x.text}", "") for x in abi.captured.sizes]
    first = [(f"{name}_context *context", ""), *sizes]
    arrays = [
        (
            f"{'const ' * (not x.is_written)}{_spell_type(x.port.dtype)} *{x.port.name}",
            _describe(abi, at),
        )
        for at, x in enumerate(abi.parameters)
    ]
    notes = [
        "Runs the program. Arrays are contiguous, with the last axis innermost, and one that is",
        "written must not overlap another. A failed call leaves inputs and state as they were.",
        *["Every size is at least 1."] * bool(sizes),
        *(f"It needs {describe_condition(x).replace('//', '/')}." for x in library.conditions),
    ]
    yield "/* " + "\n   ".join(notes) + " */\n" + _declare(f"{name}_run", [*first, *arrays])
    fields = "".join(f"    int64_t {x.name}[{len(x.shape)}];\n" for x in abi.list_measured())
    yield _LAYOUT.format(name=name, fields=fields)
    yield _declare(f"{name}_measure", [*first, (f"{name}_layout *layout", "")])
    if abi.captured.has_state:
        yield _RESET.format(name=name)


def write_header(abi: Interface, library: Library) -> str:
    name, count = abi.name, abi.target.threads
    libraries = "-llapack -lblas " * library.needs_lapack + "-lm" + " -pthread" * (count > 1)
    opening = _OPENING.format(
        name=name,
        NAME=name.upper(),
        triple=abi.target.triple,
        libraries=libraries,
        interface=interface,
    )
    pool = _POOL.format(name=name, threads=count, words=threads.count_words(count)) * (count > 1)
    constants = "".join(_list_constants(abi, library))
    parts = opening, constants, pool, _write_context(abi), *_list_functions(abi, library), _CLOSING
    return "\n".join(filter(None, parts))
