"""The training loop and its components. The built-in engine and Dassl both drive `trainer.Trainer`."""
