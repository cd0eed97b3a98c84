# No style view and an affine head: FixMatch.
TRAINER:
  STYLEMATCH:
    CLASSIFIER: normal
    APPLY_AUG: True
    APPLY_STY: False
