"""The SemAlign method: its step (`method`), class prototypes (`prototypes`) and extra augmentations (`restyle`)."""

from semalign.methods.semalign.method import SemAlign

__all__ = ["SemAlign"]
