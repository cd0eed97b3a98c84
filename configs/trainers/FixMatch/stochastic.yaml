# Table 2's "Baseline + SC".
TRAINER:
  SSDGFIXMATCH:
    CLASSIFIER: stochastic
