"""The config system: the keys and their types, config files, merging, and the keys of Dassl and the baselines."""
