"""The array functions. Each is composed from primitives, and so needs no rules of its own."""
