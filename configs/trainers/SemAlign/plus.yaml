# Not the paper's method: random orthonormal prototypes take the place of the text. It needs no text encoder.
# A control, with no confirmed gain over SemAlign: see docs/results.md.
TRAINER:
  SEMALIGN:
    PROTOTYPES: random
