"""Experiments on how good the gradients are: what they train, and their bias and noise."""
