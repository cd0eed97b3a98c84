"""A model from frozen features: fitting it, knowing when it guesses, and what to label or check next."""
