# No style view, so AdaIN's weights are not needed.
TRAINER:
  STYLEMATCH:
    CLASSIFIER: stochastic
    APPLY_AUG: True
    APPLY_STY: False
