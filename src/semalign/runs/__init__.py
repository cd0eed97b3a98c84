"""Run folders: the files that a run stores, and the checks that two runs are the same. Nothing here imports torch."""
