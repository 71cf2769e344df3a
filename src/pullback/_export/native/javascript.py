"""The JavaScript module that loads exported WebAssembly. `loader.js` is its fixed part."""

import json
import operator
import re
from collections.abc import Iterator
from importlib import resources
from typing import Any
from urllib.parse import quote

from pullback._export.native import interface
from pullback._export.native.interface import Interface
from pullback._ir.origins import format_formula
from pullback._ir.sizes import Dim, Name, Size
from pullback._support.dtypes import HALF, KIND, DType, real_of
from pullback._tensor.trees import LEAF, PARAMETER, SAME_LEAF, TreeDef

_TYPES = """\
// Made by pullback. `const model = await load(); model.run(...)`

/**
 * @typedef {{object}} Model
 * @property {{({parameters}) => {result}}} run
{notes} * @property {{() => void}} reset Gives the state the values that it had at export.
 * @property {{Uint8Array}} state A copy of the state. Assign one to go back to it.
 */

const program = {program};
/** @type {{(shapes: number[][]) => number[]}} */
const findSizes = (shapes) => [{sizes}];
/** @type {{(results: any[]) => any}} */
const arrange = (results) => ({arrangement});

"""


def _name_array(dtype: DType) -> str:
    if KIND[dtype] in "fc" and dtype not in HALF:
        return f"Float{8 * real_of(dtype).itemsize}Array"
    kind = "Int" if KIND[dtype] == "i" else "Uint"
    return f"{'Big' * (dtype.itemsize == 8)}{kind}{8 * dtype.itemsize}Array"


def _spell_size(size: Dim) -> str:
    """One that `solve` gave, in which the only function is a division."""

    def spell_atom(atom: Any) -> str:
        if type(atom) is Name:
            return atom.text
        assert atom.function is operator.floordiv
        return "Math.floor(({}) / ({}))".format(*map(_spell_size, atom.args))

    if type(size) is not Size:
        return str(size)
    terms = size.terms.items()
    return " + ".join(
        " * ".join([*[str(c)] * (c != 1 or not x), *map(spell_atom, x)]) for x, c in terms
    )


def _arrange(structure: TreeDef, leaves: Iterator[str], seen: list[str], as_type: bool) -> str:
    """The results in arrays and objects, as the function's tuples and dicts have them."""
    if structure.kind in (LEAF, PARAMETER):
        seen.append(next(leaves))
        return seen[-1]
    if type(structure.kind) is str:
        return seen[structure.keys] if structure.kind is SAME_LEAF else "null"
    items = [_arrange(child, leaves, seen, as_type) for child in structure.children]
    names = getattr(
        structure.kind, "_fields", None if structure.keys is None else structure.names()
    )
    if names is None:
        return f"[{', '.join(items)}]"
    # A computed key may even be __proto__. In a comment, a key must not end that.
    keys = (_quote(str(name)) if as_type else f"[{_quote(str(name))}]" for name in names)
    return f"{{{', '.join(map('{}: {}'.format, keys, items))}}}"


def _quote(value: Any) -> str:
    """As ASCII that is also safe in a comment, or a page's script element."""
    return re.sub("[/<@]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value))


def _find_least(code: bytes, entry: bytes) -> int:
    """The least size of a memory or a table that the module imports, which is in LEB128."""
    found = re.search(entry + rb"\x00([\x80-\xff]*[\x00-\x7f])", code)
    assert found
    return sum((byte & 0x7F) << 7 * at for at, byte in enumerate(found[1]))


def _describe_program(abi: Interface, code: bytes, files: list[str]) -> dict[str, Any]:
    arrays = [
        {
            "name": x.port.name,
            "type": _name_array(x.port.dtype),
            "dtype": x.port.dtype.name,
            "shape": [n if type(n) is int else format_formula(n) for n in x.port.shape],
            "isInput": x.is_input,
            "isWritten": x.is_written,
            "isShape": at in abi.varying.values(),
        }
        for at, x in enumerate(abi.parameters)
    ]
    return {
        "name": abi.name,
        "files": [f"./{quote(name, errors='surrogateescape')}" for name in files],
        "pages": _find_least(code, b"__linear_memory\x02"),
        "functions": _find_least(code, b"__indirect_function_table\x01\x70") + 1,
        "stateBytes": abi.state_bytes,
        "messageBytes": interface.MESSAGE_BYTES,
        "arrays": arrays,
    }


def write_loader(abi: Interface, code: bytes, files: list[str]) -> str:
    """`files` are those of the module, and perhaps of the weights."""
    captured = abi.captured
    solutions, _ = captured.solve_sizes()
    types = (f"Tensor<{_name_array(x.dtype)}>" for x in captured.results)
    leaves = (f"results[{at}]" for at in range(len(captured.results)))
    shapes = (
        (x, ", ".join(map(format_formula, x.shape)))
        for x in (*captured.arguments, *captured.results)
    )
    head = _TYPES.format(
        parameters=", ".join(
            f"{x.name}: Input<{_name_array(x.dtype)}>" for x in captured.arguments
        ),
        result=_arrange(captured.structure, types, [], True),
        notes="".join(f" *   {x.name}: {x.dtype}[{shape}]\n" for x, shape in shapes),
        program=_quote(_describe_program(abi, code, files)),
        sizes=", ".join(_spell_size(solutions[name]) for name in captured.sizes),
        arrangement=_arrange(captured.structure, leaves, [], False),
    )
    return head + resources.files(__package__).joinpath("loader.js").read_text("ascii")
