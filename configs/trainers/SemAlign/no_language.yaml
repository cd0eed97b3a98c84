# SemAlign without the class prototypes and the three losses that use them. It needs no text encoder.
TRAINER:
  SEMALIGN:
    APPLY_SA: False
    APPLY_CON: False
    APPLY_ORTH: False
