"""Timings of the library beside its peers."""
