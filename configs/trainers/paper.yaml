# The paper's protocol, for any of our trainers. `semalign train` starts from it;
# pass it as --config-file to another Dassl program, which starts from Dassl's defaults.
# Unedited, it only restates defaults. In an edited copy, every value is your choice.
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
