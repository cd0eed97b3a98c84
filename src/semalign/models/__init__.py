"""The networks that methods are built from, and the `Classifier` that a trained model is stored as."""
