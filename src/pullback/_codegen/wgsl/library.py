"""The functions that WGSL lacks, or does not promise to get right.

A shader's compiler may assume that there is no NaN, and may regroup or fuse arithmetic. So floats
are told apart by their bits, and each result passes through `keep`, which the compiler cannot see
through, since it cannot know that the argument `zero` is 0.
"""

import re
from collections.abc import Iterable

_FLOATS = """
fn keep_{f}(x: {f}) -> {f} {{ return bitcast<{f}>(bitcast<{u}>(x) | {u}(zero)); }}
fn size_{f}(x: {f}) -> {u} {{ return bitcast<{u}>(x) & {size}; }}
fn number_{f}(x: {f}) -> bool {{ return size_{f}(x) <= {infinity}; }}
fn finite_{f}(x: {f}) -> bool {{ return size_{f}(x) < {infinity}; }}
fn neg_{f}(x: {f}) -> {f} {{ return bitcast<{f}>(bitcast<{u}>(x) ^ ~{size}); }}
fn fabs_{f}(x: {f}) -> {f} {{ return bitcast<{f}>(size_{f}(x)); }}
fn copysign_{f}(x: {f}, y: {f}) -> {f} {{
  return bitcast<{f}>(size_{f}(x) | (bitcast<{u}>(y) & ~{size}));
}}
fn add_{f}(x: {f}, y: {f}) -> {f} {{ return keep_{f}(x + y); }}
fn sub_{f}(x: {f}, y: {f}) -> {f} {{ return keep_{f}(x - y); }}
fn mul_{f}(x: {f}, y: {f}) -> {f} {{ return keep_{f}(x * y); }}
fn div_{f}(x: {f}, y: {f}) -> {f} {{ return keep_{f}(x / y); }}
fn sqrt_{f}(x: {f}) -> {f} {{ return keep_{f}(sqrt(x)); }}
fn lt_{f}(x: {f}, y: {f}) -> bool {{ return (x < y) & number_{f}(x) & number_{f}(y); }}
fn le_{f}(x: {f}, y: {f}) -> bool {{ return (x <= y) & number_{f}(x) & number_{f}(y); }}
fn eq_{f}(x: {f}, y: {f}) -> bool {{ return (x == y) & number_{f}(x) & number_{f}(y); }}
fn ne_{f}(x: {f}, y: {f}) -> bool {{ return !eq_{f}(x, y); }}
fn fmuladd_{f}(x: {f}, y: {f}, z: {f}) -> {f} {{ return fma(x, y, z); }}
fn whole_{f}(x: {f}, y: {f}) -> {f} {{
  return select(x, copysign_{f}(y, x), size_{f}(x) < {whole});
}}
fn floor_{f}(x: {f}) -> {f} {{ return whole_{f}(x, floor(x)); }}
fn ceil_{f}(x: {f}) -> {f} {{ return whole_{f}(x, ceil(x)); }}
fn trunc_{f}(x: {f}) -> {f} {{ return whole_{f}(x, trunc(x)); }}
fn rint_{f}(x: {f}) -> {f} {{
  let magic = keep_{f}(bitcast<{f}>({whole}));
  return whole_{f}(x, sub_{f}(add_{f}(fabs_{f}(x), magic), magic));
}}
fn rem_{f}(x: {f}, y: {f}) -> {f} {{
  if (!finite_{f}(x) | !number_{f}(y) | (y == 0.0)) {{ return bitcast<{f}>({size} | {u}(zero)); }}
  var rest = fabs_{f}(x);
  let unit = fabs_{f}(y);
  while (finite_{f}(y) & (rest >= unit)) {{
    let gap = (size_{f}(rest) - size_{f}(unit)) & {infinity};
    rest = sub_{f}(rest, bitcast<{f}>(size_{f}(unit) + gap));
  }}
  return copysign_{f}(rest, x);
}}
fn fused_{f}(x: {f}, y: {f}, z: {f}) -> {f} {{ return keep_{f}(fma(x, y, z)); }}
fn head_{f}(x: {f}) -> {f} {{
  return bitcast<{f}>((bitcast<{u}>(x) + {half}) & ~({half} + {half} - {u}(1)));
}}
fn unfused_{f}(x: {f}, y: {f}, z: {f}) -> {f} {{
  let a = head_{f}(x); let b = head_{f}(y); let c = sub_{f}(x, a); let d = sub_{f}(y, b);
  let p = mul_{f}(x, y); let s = add_{f}(p, z); let t = sub_{f}(s, p);
  let low = add_{f}(add_{f}(add_{f}(sub_{f}(a * b, p), a * d), c * b), c * d);
  let lost = add_{f}(add_{f}(sub_{f}(p, sub_{f}(s, t)), sub_{f}(z, t)), low);
  return select(s, add_{f}(s, lost), finite_{f}(lost) & (lost != 0.0));
}}
"""
_FORMATS = {"f32": ("u32", 32, 23, "u"), "f64": ("u64", 64, 52, "lu")}


def _instantiate(name: str) -> str:
    unsigned, width, fraction, suffix = _FORMATS[name]
    size, bias = (1 << width - 1) - 1, (1 << width - fraction - 2) - 1
    numbers = {
        "size": size,
        "infinity": size >> fraction << fraction,
        "whole": bias + fraction << fraction,  # from here on, every float is an integer
        "half": 1 << fraction // 2,
    }
    return _FLOATS.format(f=name, u=unsigned, **{k: f"{n:#x}{suffix}" for k, n in numbers.items()})


def functions(*sources: str) -> dict[str, str]:
    """Each function of some WGSL by its name. Later ones replace earlier ones."""
    found = (text for source in sources for text in re.split(r"(?m)^(?=fn )", source)[1:])
    return {text[3 : text.index("(")]: text.rstrip() for text in found}


NATIVE = functions(*map(_instantiate, _FORMATS))


def find_needed(library: dict[str, str], text: str) -> Iterable[str]:
    """The functions that `text` calls, and those that they call."""
    found: dict[str, str] = {}
    pending = [text]
    while pending:
        for name in re.findall(r"(\w+)\(", pending.pop()):
            if name in library and name not in found:
                pending.append(found.setdefault(name, library[name]))
    return found.values()
