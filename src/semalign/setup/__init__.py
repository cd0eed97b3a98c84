"""Setting up a run: resolving its config, and building its backbone and method from that."""
