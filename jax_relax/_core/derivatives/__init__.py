"""Derivative rules, and the marks by which `expectation` finds a hard step."""
