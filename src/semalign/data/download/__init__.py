"""Downloading the benchmarks, and drawing the demo's images."""
