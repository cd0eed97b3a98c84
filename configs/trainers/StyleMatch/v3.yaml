# StyleMatch without the style-transferred view, so it does not need the AdaIN weights.
TRAINER:
  STYLEMATCH:
    CLASSIFIER: stochastic
    APPLY_AUG: True
    APPLY_STY: False
