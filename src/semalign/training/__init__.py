"""The training loop and its parts. The built-in engine and Dassl's both run `trainer.Trainer`."""
