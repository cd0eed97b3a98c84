"""The commands. Each `tools/NAME.py` is also `semalign NAME`."""
