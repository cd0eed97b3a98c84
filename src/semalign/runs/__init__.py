"""What a run leaves in its folder, and what makes two runs the same. Nothing here imports torch."""
