"""Triton kernels for a GPU. Imported only when a call asks for them and JAX has one.

The tiles, the warps and the arithmetic of the inner loops were tuned on an H100, so change them
only with a GPU to measure on. They are in Triton because jax 0.12.2 removed Pallas's Triton back
end, and Mosaic GPU would need them written anew around its layouts.
"""
