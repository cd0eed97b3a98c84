"""Settings: the keys (`keys`), their types (`option`), and the layers that make a run's config (`load`)."""
