"""The public transformations: `jit` and its guards, `grad`, `vmap`, control flow, custom rules."""
