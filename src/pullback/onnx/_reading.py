"""From ONNX's protocol buffers to graphs, with a list of all that cannot be run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from inspect import signature
from typing import Any

import onnx
from onnx import AttributeProto, defs, helper

from pullback.onnx import _operators  # noqa: F401 (it fills the table)
from pullback.onnx._graph import Graph, Node
from pullback.onnx._registry import LOWERINGS
from pullback.onnx._stored import Storage
from pullback.onnx._values import constant, element_type, shape_of

OLDEST, NEWEST = 7, 29  # opsets
MAX_DEPTH = 50  # of graphs and functions inside each other
MAX_NODES = 1_000_000  # with those of a function counted at each call

Bindings = Mapping[str, AttributeProto]


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[Any]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def is_supported(schema: Any) -> bool:
    """Whether this version of an operator can be run."""
    name, version = schema.name, schema.since_version
    if schema.domain:
        return has_body(schema)
    is_outdated = version < OLDEST and defs.get_schema(name, OLDEST).since_version > version
    if name in LOWERINGS:
        return LOWERINGS[name].since <= version <= NEWEST and not is_outdated
    return has_body(schema)


class Reader:
    def __init__(self, functions: Iterable[Any] = (), folder: str | None = None) -> None:
        self._functions = {
            (_domain(f.domain), f.name, getattr(f, "overload", "")): f for f in functions
        }
        self._storage, self._depth, self._nodes = Storage(folder), 0, 0
        self._bodies: dict[Any, tuple[Graph, int]] = {}  # each with its count of nodes
        self._lacks: Counter[str] = Counter()

    def model(self, proto: Any) -> Graph:
        opsets = _opsets(proto.opset_import)
        if (version := opsets.get("", 0)) > (known := defs.onnx_opset_version()):
            self._lacks[f"opset {version} (the installed onnx package knows up to {known})"] += 1
        return self.finished(self._graph(proto.graph, opsets, {}))

    def finished(self, graph: Graph) -> Graph:
        if self._lacks:
            lines = (f"\n- {x}" + f" ({n} times)" * (n > 1) for x, n in sorted(self._lacks.items()))
            raise NotImplementedError(f"onnx.load: pullback does not support:{''.join(lines)}")
        if graph.free:
            names = ", ".join(map(repr, sorted(graph.free)))
            raise ValueError(f"onnx.load: the graph uses {names} before anything defines it")
        return graph

    def _accepts(self, code: int) -> bool:
        try:
            element_type(code)
        except NotImplementedError as error:
            self._lacks[str(error)] += 1
            return False
        return True

    def _check_type(self, declared: Any) -> None:
        kind = declared.WhichOneof("value")
        if kind in ("sequence_type", "optional_type"):
            self._check_type(getattr(declared, kind).elem_type)
        elif kind == "tensor_type" and declared.tensor_type.elem_type:
            self._accepts(declared.tensor_type.elem_type)
        elif kind not in (None, "tensor_type"):
            self._lacks[f"values of the kind {kind.removesuffix('_type')}"] += 1

    def _constant(self, proto: Any) -> Any:
        dense = getattr(proto, "values", proto)
        return constant(self._storage.array(proto)) if self._accepts(dense.data_type) else None

    def _graph(self, proto: Any, opsets: dict[str, int], bound: Bindings) -> Graph:
        for value in (*proto.input, *proto.output):
            self._check_type(value.type)
        constants = {x.name: self._constant(x) for x in proto.initializer}
        constants |= {x.values.name: self._constant(x) for x in proto.sparse_initializer}
        inputs, outputs = ([x.name for x in values] for values in (proto.input, proto.output))
        graph = self._assembled(inputs, outputs, proto.node, opsets, bound)
        graph.constants, graph.free = constants, graph.free - constants.keys()
        graph.types = [_copy(x.type) for x in proto.output]
        return graph

    def function(self, proto: Any, opsets: dict[str, int], given: Bindings) -> Graph:
        bound = {x.name: x for x in proto.attribute_proto} | dict(given)
        opsets = opsets | _opsets(proto.opset_import)
        graph = self._assembled(list(proto.input), list(proto.output), proto.node, opsets, bound)
        if graph.free:
            raise ValueError(f"onnx.load: the function {proto.name} lacks {min(graph.free)!r}")
        return graph

    def _assembled(
        self, inputs: list[str], outputs: list[str], protos: Any, opsets: Any, bound: Bindings
    ) -> Graph:
        if self._depth >= MAX_DEPTH:
            raise ValueError(
                f"onnx.load: graphs and functions are nested more than {MAX_DEPTH} deep, or a "
                "function calls itself"
            )
        self._depth += 1
        graph = Graph(inputs, outputs, [self._node(proto, opsets, bound) for proto in protos])
        self._depth -= 1
        self._nodes += len(graph.nodes)
        if self._nodes > MAX_NODES:
            raise ValueError(
                f"onnx.load: with its functions written out, the model has more nodes than the "
                f"limit of {MAX_NODES:,}"
            )
        defined = set(inputs)
        for node in graph.nodes:
            graph.free |= node.reads() - defined
            defined.update(node.outputs)
        graph.free |= set(outputs) - defined
        return graph

    def _node(self, proto: Any, opsets: dict[str, int], bound: Bindings) -> Node:
        domain, name = _domain(proto.domain), proto.op_type
        node = Node(name, proto.name, _trimmed(proto.input), list(proto.output))
        given = {
            x.name: bound[x.ref_attr_name] if x.ref_attr_name else x
            for x in proto.attribute
            if not x.ref_attr_name or x.ref_attr_name in bound
        }
        local = domain, name, getattr(proto, "overload", "")
        schema = _schema(name, opsets.get(domain, 0), domain)
        if local in self._functions:
            key = local, *[(label, x.SerializeToString()) for label, x in given.items()]
            before = self._nodes
            if key not in self._bodies:
                body = self.function(self._functions[local], opsets, given)
                self._bodies[key] = body, self._nodes - before
            node.body, count = self._bodies[key]
            self._nodes = before + count
            return node
        for label, x in given.items():  # even those of an unknown node, to list what they lack
            if x.type == AttributeProto.GRAPH:
                node.graphs[label] = self._graph(x.g, opsets, bound)
        full_name = f"{domain}.{name}" if domain else name
        if full_name in LOWERINGS and not defs.has(name, domain):  # one of onnxruntime's own
            node.operator = full_name
            self._lowered(node, given, opsets.get(domain, 0))
            self._check_signature(node)
            return node
        if schema is None or not is_supported(schema):
            is_known = not domain and defs.has(name) and is_supported(defs.get_schema(name))
            where = f" in opset {opsets.get(domain, 0)}" * is_known
            self._lacks[f"the operator {full_name}{where}"] += 1
            return node
        _check_arguments(node, schema, given)
        for label in given.keys() - schema.attributes.keys():
            self._lacks[f"the attribute {label} of {name}"] += 1
        defaults = {
            k: x.default_value for k, x in schema.attributes.items() if x.default_value.type
        }
        given = defaults | {k: x for k, x in given.items() if k in schema.attributes}
        if not domain and name in LOWERINGS:
            self._lowered(node, given, opsets[domain])
        else:
            whole = helper.make_node(name, node.inputs, node.outputs, domain=domain)
            whole.attribute.extend(_copy(x, name=label) for label, x in given.items())
            node.body = partial(_defined_body, whole.SerializeToString(), tuple(opsets.items()))
        return node

    def _lowered(self, node: Node, given: Bindings, opset: int) -> None:
        slots = LOWERINGS[node.operator].named
        for label, attribute in given.items():
            if (slot := slots.get(label.lower())) is None:
                self._lacks[f"the attribute {label} of {node.operator}"] += 1
            elif label not in node.graphs:
                value = node.attributes[label.lower()] = self._value(attribute)
                each = value if isinstance(value, list) else [value]
                for choice in each if slot.choices else ():
                    if choice not in slot.choices:
                        self._lacks[f"{label}={choice!r} in {node.operator}"] += 1
                if slot.is_type and value:
                    self._accepts(value)
        extras = {"opset": opset, "outputs": len(_trimmed(node.outputs))}
        if node.operator == "Split":
            extras["outputs"] = len(node.outputs)
        if node.operator == "BatchNormalization" and opset < 14 and extras["outputs"] > 1:
            self._lacks["BatchNormalization in training mode, before opset 14"] += 1
        node.attributes |= {name: value for name, value in extras.items() if name in slots}

    def _check_signature(self, node: Node) -> None:
        """For an operator that has no schema."""
        try:
            signature(LOWERINGS[node.operator].function).bind(*node.inputs, **node.attributes)
        except TypeError as error:
            self._lacks[f"this form of {node.operator} ({error})"] += 1

    def _value(self, attribute: Any) -> Any:
        value = helper.get_attribute_value(attribute)
        if attribute.type in (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR):
            return self._constant(value)
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in value]
        if attribute.type == AttributeProto.TYPE_PROTO:
            return self._check_type(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _copy(proto: Any, **changes: Any) -> Any:
    """A part of a message would keep the whole of it in memory."""
    copy = type(proto)(**changes)
    copy.MergeFrom(proto)
    for name, value in changes.items():
        setattr(copy, name, value)
    return copy


def _trimmed(names: Sequence[str]) -> list[str]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept


@lru_cache(maxsize=1024)
def _schema(name: str, version: int, domain: str) -> Any:
    try:
        return defs.get_schema(name, version, domain)
    except defs.SchemaError:
        return None


def _check_arguments(node: Node, schema: Any, given: Bindings) -> None:
    single = defs.OpSchema.FormalParameterOption.Single
    inputs = [*node.inputs, *[""] * len(schema.inputs)]
    missing = [
        x.name for x, y in zip(schema.inputs, inputs, strict=False) if x.option == single and not y
    ]
    missing += [name for name, x in schema.attributes.items() if x.required and name not in given]
    # Exporters leave out the `roi` and `scales` that the first versions of Resize call required.
    if missing and not (node.operator == "Resize" and len(node.inputs) > 2 and node.inputs[0]):
        raise ValueError(f"onnx.load: {node.label} lacks {', '.join(missing)}")
    if len(node.inputs) > schema.max_input:
        raise ValueError(f"onnx.load: {node.label} takes at most {schema.max_input} inputs")


def _type_of(value: Any) -> Any:
    if value is None:
        return onnx.TypeProto()
    shape = [n if type(n) is int else None for n in shape_of(value)]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _defined_body(node: bytes, opsets: Any, inputs: list[Any]) -> Graph:
    """The graph that ONNX defines an operator by. It may depend on the types of the inputs."""
    return _expanded(node, opsets, tuple(_type_of(x).SerializeToString() for x in inputs))


@lru_cache(maxsize=256)
def _expanded(node: bytes, opsets: Any, types: tuple[bytes, ...]) -> Graph:
    proto, opsets = onnx.NodeProto.FromString(node), dict(opsets)
    schema = _schema(proto.op_type, opsets[proto.domain], proto.domain)
    if schema.has_context_dependent_function:
        version = _nearest(schema.context_dependent_function_opset_versions, opsets[proto.domain])
        text = schema.get_context_dependent_function_with_opset_version(version, node, list(types))
    else:
        version = _nearest(schema.function_opset_versions, opsets[proto.domain])
        text = schema.get_function_with_opset_version(version)
    if not text:
        raise ValueError(f"ONNX does not define {proto.op_type} for these inputs and attributes")
    reader, given = Reader(), {x.name: x for x in proto.attribute}
    return reader.finished(reader.function(onnx.FunctionProto.FromString(text), opsets, given))


def _nearest(versions: list[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))
