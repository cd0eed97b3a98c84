# The full StyleMatch, which is also what `--trainer StyleMatch` runs without a config file.
TRAINER:
  STYLEMATCH:
    CLASSIFIER: stochastic
    APPLY_AUG: True
    APPLY_STY: True
