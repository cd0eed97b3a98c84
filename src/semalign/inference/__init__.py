"""The stored model: loading, predicting and exporting, with none of its method's code."""
