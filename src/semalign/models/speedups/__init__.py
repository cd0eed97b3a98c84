"""Faster replacements for standard layers. Each computes the same function as the layer that it replaces."""
