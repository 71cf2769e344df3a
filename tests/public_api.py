"""Lists the public API, a line for each promise. `make api` runs this, to renew public_api.txt."""

import argparse
import ast
import inspect
import re
import sys
import textwrap
from pathlib import Path

import pullback as pb
from pullback import _command
from pullback._support import options
from pullback._support.hints.names import MissingAttribute
from pullback._tensor.tensor import _Refused
from pullback.models import _bert, _decoder, _resnet, _seq2seq, _vision, _wav2vec2, _whisper
from pullback.onnx._backend import _Prepared
from pullback.onnx._model import Model

PINNED = Path(__file__).with_suffix(".txt")
HEADER = "# The public API: each line is promised for good. `make api` adds to this file.\n"
NOT_CALLED = pb.Tensor, pb.tree.TreeDef, pb.optim.Optimizer  # only the library makes these
PLUMBING = {"__init__", "__init_subclass__", "__new__", "__repr__", "__getnewargs__", "__replace__"}
PLUMBING |= {f"__{verb}{noun}__" for verb in ("get", "set", "del") for noun in ("attr", "state")}
PLUMBING |= {"__getattribute__", "__reduce__", "__get__", "__dir__"}


def results():
    """The classes that users get objects of, and cannot name."""
    x, m = pb.ones(2), pb.eye(2)
    with pb.profile() as p:
        pb.jit(pb.sum)(x)
    found = {
        "__array_namespace_info__()": pb.__array_namespace_info__(),
        "Tensor.at[]": x.at[0],
        "explain()": pb.explain(pb.sum, x),
        "finfo()": pb.finfo(x),
        "iinfo()": pb.iinfo(pb.int8),
        "nn.Module.load_state_dict()": pb.nn.Identity().load_state_dict({}),
        "optim.Optimizer.param_groups[]": pb.optim.SGD(x).param_groups[0],
        "profile.kernels[]": p.kernels[0],
        "topk()": pb.topk(x, 1),
    }
    found |= {f"unique_{n}()": getattr(pb, f"unique_{n}")(x) for n in ("all", "counts", "inverse")}
    for name in ("eig", "eigh", "qr", "slogdet", "svd"):
        found[f"linalg.{name}()"] = getattr(pb.linalg, name)(m)
    kinds = {name: type(result) for name, result in found.items()}
    models = {
        "bert": _bert.Bert, "llama": _decoder.Decoder, "resnet": _resnet.ResNet,
        "t5": _seq2seq.Seq2Seq, "vit": _vision.ViT, "wav2vec2": _wav2vec2.Wav2Vec2,
        "whisper": _whisper.Whisper,
    }  # fmt: skip
    kinds |= {f"models.load({name})": kind for name, kind in models.items()}
    return kinds | {"onnx.load()": Model, "onnx.backend.prepare()": _Prepared}


def signature(f, bound=False):
    parameters = [
        p.replace(annotation=p.empty, default=... if " at 0x" in repr(p.default) else p.default)
        for p in list(inspect.signature(f).parameters.values())[bound:]
    ]
    for at, p in enumerate(parameters):  # a name that cannot be passed is not promised
        if p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL, p.VAR_KEYWORD):
            parameters[at] = p.replace(name=f"_{at}")
    return re.sub(r"\b_\d+", "_", str(inspect.Signature(parameters)).replace("Ellipsis", "..."))


def is_ours(f):
    return inspect.isfunction(f) and inspect.getfile(inspect.unwrap(f)).startswith(pb.__path__[0])


def attributes(kind):
    """Those that a class declares, or that its methods give to `self`."""
    yield from inspect.get_annotations(kind)
    yield from (
        name for name, x in vars(kind).items() if type(x) not in (_Refused, MissingAttribute)
    )
    yield from getattr(vars(kind).get("_signature"), "parameters", ())
    for member in vars(kind).values():
        if is_ours(member):
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(member)))):
                is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                if is_set and getattr(node.value, "id", None) == "self":
                    yield node.attr


def members(prefix, kind, public):
    """What a class has besides that of its public bases."""
    if hasattr(kind, "_fields"):
        yield f"{prefix} = ({', '.join(kind._fields)})"
        return
    shown = {inner for base in kind.__mro__[1:] if base in public for inner in base.__mro__}
    own = [x for x in kind.__mro__ if x not in shown and x.__module__.startswith("pullback")]
    for name in {name for base in own for name in attributes(base)} - PLUMBING:
        member = inspect.getattr_static(kind, name, None)
        f = getattr(member, "__func__", member)
        is_method = is_ours(f)
        inherited = (inspect.getattr_static(base, name, None) for base in shown)
        if is_method and any(is_ours(g) and signature(g) == signature(f) for g in inherited):
            continue
        if name[0] != "_" or (name == "__call__" and is_method):
            bound = not isinstance(member, staticmethod)
            yield f"{prefix}.{name}{signature(f, bound) if is_method else ''}"
        elif name.startswith("__") and is_method:
            yield f"{prefix}.{name}"


def names(module=pb, prefix="pb"):
    """Each name that has no underscore, whether or not it was meant to be public."""
    for name in {*module.__all__, *(name for name in dir(module) if name[0] != "_")}:
        yield f"{prefix}.{name}", (thing := getattr(module, name))
        if inspect.ismodule(thing) and thing.__name__ == f"{module.__name__}.{name}":
            yield from names(thing, f"{prefix}.{name}")


def flags(parser, prefix):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from flags(inner, f"{prefix} {name}")
        elif action.option_strings:
            values = action.choices or ["VALUE" * (action.nargs != 0)]
            yield from (f"{prefix} {x} {v}".strip() for x in action.option_strings for v in values)
    yield " ".join([prefix, *(x.metavar for x in parser._actions if not x.option_strings)])


def live():
    things = dict(names())
    public = [x for x in things.values() if inspect.isclass(x)]
    lines = ["pb.__version__", "pb.__array_api_version__", *flags(_command._parser(), "pullback")]
    lines += [f"pb.config: {name}, PULLBACK_{name.upper()}" for name in options._PARSERS]
    for name, thing in things.items():
        if inspect.isclass(thing) and thing.__module__.startswith("pullback"):
            lines.append(name + ("" if thing in NOT_CALLED else signature(thing.__init__, True)))
            lines += members(name, thing, public)
        else:
            lines.append(name + (signature(thing) if inspect.isfunction(thing) else ""))
    for name, kind in results().items():
        lines += members(f"pb.{name}", kind, public)
    return sorted(set(lines))


def parameters_of(line):
    """Its name, the parameters that may be passed by position, and the others."""
    name, text = re.fullmatch(r"(.*?\w)(?:\(((?!.*\)[. ]).*)\))?", line).groups("")
    listed = re.findall(r"(?:\([^)]*\)|[^, ])+", text)
    star = next((at for at, x in enumerate(listed) if x[0] == "*"), len(listed))
    return name, listed[:star], set(listed[star:]) - {"*"}


def extends(old, new):
    """Whether `new` is the signature `old`, with optional parameters added."""
    if not old[-1] == new[-1] == ")" or " = " in old + new:
        return False
    (name, first, rest), (other, now_first, now_rest) = map(parameters_of, (old, new))
    added = [*now_first[len(first) :], *now_rest - rest]
    kept = name == other and now_first[: len(first)] == first and rest <= now_rest
    return kept and all("=" in parameter for parameter in added)


def differences():
    """The promises that are broken, and those that are new."""
    pinned, now = set(PINNED.read_text("utf-8").splitlines()[1:]), set(live())
    new = sorted(now - pinned)
    return sorted(x for x in pinned - now if not any(extends(x, y) for y in new)), new


if __name__ == "__main__":
    if broken := differences()[0]:
        sys.exit("\n  ".join(["Nothing was written, since these promises are broken:", *broken]))
    PINNED.write_text(HEADER + "".join(f"{line}\n" for line in live()), "utf-8", newline="\n")
