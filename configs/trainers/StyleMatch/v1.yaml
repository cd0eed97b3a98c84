# The whole of StyleMatch, as --trainer StyleMatch alone runs it.
TRAINER:
  STYLEMATCH:
    CLASSIFIER: stochastic
    APPLY_AUG: True
    APPLY_STY: True
