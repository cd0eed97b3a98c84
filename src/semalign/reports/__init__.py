"""Reports: tables and plots that compare the results of many runs.

`load` reads each result.json, `selection` applies model selection, and `columns` groups the runs that can be compared
into a `Report`. `statistics` computes each cell's mean, standard deviation and paired t confidence interval. `tables`
(with `notes`), `output` and `plot` present them, next to the published numbers in `paper`.
"""
