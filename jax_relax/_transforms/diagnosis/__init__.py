"""The analysis behind `diagnose`."""
