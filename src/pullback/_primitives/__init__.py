"""The closed set of operations, by family. Each works on nodes and is defined in one place."""
