"""The immutable graph: types, sizes, nodes, primitives and programs."""
