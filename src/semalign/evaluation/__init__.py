"""Scoring a model on images that it has not been trained on."""
