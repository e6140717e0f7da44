"""Triton kernels for a GPU. Imported only when a call asks for them and JAX has one."""
