"""Downloading and installing the benchmarks, and generating the demo dataset."""
