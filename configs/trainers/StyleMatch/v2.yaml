# StyleMatch with the style-transferred view, but without the strongly augmented view.
TRAINER:
  STYLEMATCH:
    CLASSIFIER: stochastic
    APPLY_AUG: False
    APPLY_STY: True
