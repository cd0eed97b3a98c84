"""Sweeps: grids of training runs, on one machine or on a Slurm cluster.

`spec` reads a sweep's YAML file into a `grid.Grid`, which expands into runs. `sweep.Sweep` validates those runs and
finds out which are finished. `local` or `slurm` launches the rest, and `progress` shows how far they are.
"""
