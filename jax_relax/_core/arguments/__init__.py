"""Checks of what callers pass, and the class axes that they name."""
