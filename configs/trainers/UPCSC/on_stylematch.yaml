# UPCSC on StyleMatch; --trainer UPCSC alone builds on FixMatch.
TRAINER:
  UPCSC:
    CLASSIFIER: stochastic
    APPLY_AUG: True
    APPLY_STY: True
