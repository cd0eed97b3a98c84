"""Pretrained weights: downloading them, converting them to timm, and reading the input that they expect."""
