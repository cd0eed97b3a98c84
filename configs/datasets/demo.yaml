# `semalign demo`: handwritten digits in four styles, sized for two CPU cores.
DATASET:
  NAME: SSDGFolder
  TARGET_DOMAINS: [stitch]
  NUM_LABELED: 90  # 3 for each digit and source style

INPUT:
  SIZE: (48, 48)
  TRANSFORMS: [random_translation, normalize]  # a mirrored digit is no digit

OPTIM:
  MAX_EPOCH: 5

TRAINER:
  SEMALIGN:
    TEXT_ENCODER: sentence-transformers/all-MiniLM-L6-v2
    STRONG_TRANSFORMS: [randaugment_fixmatch, cutout, normalize]
