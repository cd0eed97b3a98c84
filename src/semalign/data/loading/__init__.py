"""Data loading for training: the cache of decoded images, the store that serves them, and the samplers."""
