"""`semalign fit`: a classifier on the features of a frozen backbone. docs/fit.md describes the method.

Start at `fit.run_fit`. The steps, in order:

- `features`, `feature_set`: cached image features, with their labels and domains.
- `zero_shot`: text embeddings of the class names.
- `heads`, `label_propagation`: a linear probe, a zero-shot head, and an LDA head on propagated labels.
- `cross_validation`, `ensemble`: the ensemble weights of those three heads.
- `calibration`: temperature scaling, and the thresholds of the OOD (out-of-distribution) detector.
- `storage`, `distillation`: the run folder, and the optional student network.

`active_learning` and `label_errors` work on a stored fit, for `semalign suggest` and `semalign audit`.
"""
