"""The graph IR: symbolic sizes, nodes and programs, with the rewrite engine and the interpreter."""
