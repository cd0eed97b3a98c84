"""Settings: the keys, their types, the layers that merge them, and the translation of other programs' keys."""
