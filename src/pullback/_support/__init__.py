"""Options, caches, element types, devices, the memory pool, and all platform code."""
