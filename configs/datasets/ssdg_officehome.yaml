# Office-Home: art, clipart, product, real_world
DATASET:
  NAME: SSDGOfficeHome
  NUM_LABELED: 1950  # 10 for each class and source domain; 975 for 5

INPUT:
  SIZE: (224, 224)
  TRANSFORMS: [random_flip, random_translation, normalize]

MODEL:
  BACKBONE:
    NAME: resnet18
    PRETRAINED: True
