"""What depends on JAX itself: compiling, platforms, meshes, pytrees and its internals."""
