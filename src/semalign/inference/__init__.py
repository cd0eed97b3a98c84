"""Loading, predicting with and exporting a stored model. None of this needs the code of its training method."""
