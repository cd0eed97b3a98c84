"""The data pipeline: dataset readers, splits, leakage checks, image decoding, caches and samplers."""
