"""Choices among exponentially many structures, each made by a dynamic program."""
