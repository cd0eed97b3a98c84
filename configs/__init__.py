"""The shipped YAML files. setup.py installs this folder as `semalign.configs`."""
