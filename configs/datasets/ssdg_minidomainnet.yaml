# miniDomainNet: clipart, painting, real, sketch
DATASET:
  NAME: SSDGMiniDomainNet
  NUM_LABELED: 3780  # 10 for each class and source domain; 1890 for 5

INPUT:
  SIZE: (224, 224)
  TRANSFORMS: [random_flip, random_translation, normalize]

MODEL:
  BACKBONE:
    NAME: resnet18
    PRETRAINED: True
