"""Compilation for an NVIDIA card that need not be there. tests/cards is built on this."""
