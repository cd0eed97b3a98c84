"""Near-duplicate detection: which files show the same image."""
