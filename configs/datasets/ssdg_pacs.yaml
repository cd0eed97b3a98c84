# PACS: art_painting, cartoon, photo, sketch
DATASET:
  NAME: SSDGPACS
  NUM_LABELED: 210  # 10 for each class and source domain; 105 for 5

INPUT:
  SIZE: (224, 224)
  TRANSFORMS: [random_flip, random_translation, normalize]

MODEL:
  BACKBONE:
    NAME: resnet18
    PRETRAINED: True
