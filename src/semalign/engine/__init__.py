"""What both hosts run: `training.Training` and its parts. `builtin` is the host that needs no Dassl."""
