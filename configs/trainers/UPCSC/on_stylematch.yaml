# UPCSC on top of StyleMatch. Without this file, `--trainer UPCSC` builds on FixMatch.
TRAINER:
  UPCSC:
    CLASSIFIER: stochastic
    APPLY_AUG: True
    APPLY_STY: True
