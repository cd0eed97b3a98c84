# A control, not the paper's method: random orthonormal prototypes replace the text embeddings of the class names.
# It needs no text encoder, and has no confirmed gain over SemAlign: see docs/results.md.
TRAINER:
  SEMALIGN:
    PROTOTYPES: random
