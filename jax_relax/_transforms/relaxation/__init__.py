"""The analysis and the interpreter behind `relax`."""
