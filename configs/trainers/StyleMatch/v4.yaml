# StyleMatch without the style-transferred view and with a plain linear classifier, which amounts to FixMatch.
TRAINER:
  STYLEMATCH:
    CLASSIFIER: normal
    APPLY_AUG: True
    APPLY_STY: False
