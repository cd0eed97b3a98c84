"""Sweeps: grids of training runs, on one machine or on a Slurm cluster."""
