"""Helpers that every other folder may use: files, logging, tables, devices and random seeds."""
