"""The analysis and the interpreter behind `expectation`."""
