"""Dot-product attention with a method in place of softmax."""
