# SemAlign without its prototypes and their three losses. It needs no text encoder.
TRAINER:
  SEMALIGN:
    APPLY_SA: False
    APPLY_CON: False
    APPLY_ORTH: False
