"""Logits and the maps over them. Each folder holds one kind of helper that all functions share."""
