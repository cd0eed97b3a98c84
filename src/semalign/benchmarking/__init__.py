"""Measurements of SemAlign itself: the time of a training step, and the accuracy and time of `fit`."""
