"""What both hosts run: `configure`, `training.Training` and its parts. `builtin` is the host that needs no Dassl."""
