# A folder as a benchmark, under the paper's protocol: mirrored views, a BatchNorm group for each source, classes drawn
# as they come, an epoch that the smallest source sets, and a centre crop to test on. It assumes balanced domains.
DATASET:
  NAME: SSDGFolder
  PROTOCOL: paper
  NUM_LABELED: -1  # use every label; a positive number hides all but that many

INPUT:
  SIZE: (224, 224)
  TRANSFORMS: [random_flip, random_translation, normalize]

MODEL:
  BACKBONE:
    NAME: resnet18
    PRETRAINED: True
