"""Tests that hold our code to values which the official code computed. README.md explains them."""
