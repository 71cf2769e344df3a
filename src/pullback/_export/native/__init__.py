"""Exporting to object code: a C library, or a WebAssembly module."""
