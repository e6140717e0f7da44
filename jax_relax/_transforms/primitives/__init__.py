"""What the transforms know of each of JAX's primitives. `table.py` has one rule for each."""
