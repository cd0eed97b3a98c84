# Digits-DG: mnist, mnist_m, svhn, syn
DATASET:
  NAME: SSDGDigitsDG
  NUM_LABELED: 300  # 10 for each class and source domain; 150 for 5

INPUT:
  SIZE: (224, 224)
  TRANSFORMS: [random_flip, random_translation, normalize]

MODEL:
  BACKBONE:
    NAME: resnet18
    PRETRAINED: True
