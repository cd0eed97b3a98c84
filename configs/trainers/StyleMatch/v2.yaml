# The style view without the strong view.
TRAINER:
  STYLEMATCH:
    CLASSIFIER: stochastic
    APPLY_AUG: False
    APPLY_STY: True
