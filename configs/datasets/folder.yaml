# Your own images under --root: <domain>/<class>/<image>, and <domain>/unlabeled/<image>.
DATASET:
  NAME: SSDGFolder
  NUM_LABELED: -1  # use every label; a positive number hides all but that many

INPUT:
  SIZE: (224, 224)
  TRANSFORMS: [random_flip, random_translation, normalize]

MODEL:
  BACKBONE:
    NAME: resnet18
    PRETRAINED: True
