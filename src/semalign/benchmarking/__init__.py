"""Benchmarks of SemAlign itself: the time and GPU launches of a training step, and the accuracy and time of `fit`."""
