"""From files on disk to batches of pixels: readers, splits, the decoded-image cache and sampling."""
