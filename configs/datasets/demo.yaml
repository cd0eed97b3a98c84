# `semalign demo`: handwritten digits in four styles, sized for two CPU cores.
DATASET:
  NAME: SSDGFolder
  TARGET_DOMAINS: [stitch]
  NUM_LABELED: 150  # 5 for each digit and source style

INPUT:
  SIZE: (64, 64)
  TRANSFORMS: [random_translation, normalize]  # a mirrored digit is no digit

DATALOADER:
  TRAIN_X:
    SAMPLER: RandomSampler  # two backbone passes a step, not six
    BATCH_SIZE: 15

TRAIN:
  COUNT_ITER: train_x  # ten steps an epoch

OPTIM:
  MAX_EPOCH: 10

TRAINER:
  SEMALIGN:
    TEXT_ENCODER: sentence-transformers/all-MiniLM-L6-v2
    STRONG_TRANSFORMS: [randaugment_fixmatch, cutout, normalize]
