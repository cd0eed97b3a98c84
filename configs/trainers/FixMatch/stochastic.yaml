# FixMatch with a stochastic classifier: the row "Baseline + SC" in the paper's Table 2.
TRAINER:
  SSDGFIXMATCH:
    CLASSIFIER: stochastic
