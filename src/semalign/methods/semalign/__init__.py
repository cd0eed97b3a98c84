"""SemAlign: its step (`method`), its prompts and prototypes, and its extra augmentations (`restyle`)."""

from semalign.methods.semalign.method import SemAlign

__all__ = ["SemAlign"]
