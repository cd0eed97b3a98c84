# Your own images under --root: <domain>/<class>/<image>, and <domain>/unlabeled/<image>.
# The run's length, BatchNorm groups, balance of classes and held-out images follow from the data.
DATASET:
  NAME: SSDGFolder
  NUM_LABELED: -1  # use every label; a positive number hides all but that many

INPUT:
  SIZE: (224, 224)
  TRANSFORMS: [random_translation, normalize]  # a mirror can change a class; add random_flip where it does not

MODEL:
  BACKBONE:
    NAME: resnet18
    PRETRAINED: True
