"""Image files: finding them, decoding them and resizing them."""
