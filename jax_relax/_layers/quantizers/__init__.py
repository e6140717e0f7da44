"""The vector, residual and scalar quantisers."""
