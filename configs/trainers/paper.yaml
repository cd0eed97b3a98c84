# The paper's training protocol, for any trainer of this package. `semalign train` uses these values by default.
# Pass this file as --config-file to any other Dassl program, which would otherwise use Dassl's defaults.
# With its values unchanged, the file counts as defaults, which may still adapt to the data or the backbone.
# Once you change any value in a copy, all of that copy's values count as your choices.
DATALOADER:
  TRAIN_X:
    SAMPLER: SeqDomainSampler
    BATCH_SIZE: 48
  TEST:
    BATCH_SIZE: 100

OPTIM:
  NAME: sgd
  LR: 0.003
  MAX_EPOCH: 20
  LR_SCHEDULER: cosine

TRAIN:
  COUNT_ITER: train_u
