"""Helpers that every other sub-package may use: files, logging, tables, devices and random seeds."""
