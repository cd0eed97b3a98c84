"""The reader of your own images (the SSDGFolder dataset), which takes labels from folder names or from a table.

- `reader` is the entry point, and builds the dataset.
- `contents` lists every image with its label, domain, split and group.
- `layouts` reads those from folder names.
- `label_table` reads them from a table, with the help of `table_files`, `table_columns`, `table_splits` and `groups`.
- `unlisted` decides what to do with the images that a table omits.
- `relabeling` applies the extra labels of `--labels`.
- `label_names` interprets names such as `n/a`, `unlabeled` and `val2017`.

docs/input.md describes the rules for users.
"""
