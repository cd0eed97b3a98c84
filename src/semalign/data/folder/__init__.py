"""The reader of your own images, which takes labels from folder names or from a table."""
