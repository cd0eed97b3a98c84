# SemAlign with additions of ours, which are not the paper's. docs/results.md has what they gain.
LABEL: SemAlign, plus
TRAINER:
  SEMALIGN:
    POOL_BATCH_NORM: True
    HEAD_FROM_MEANS: True
