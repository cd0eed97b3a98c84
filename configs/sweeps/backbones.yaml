# The runs that chose the default learning rates of transformer backbones, by validation accuracy on the source domains.
trainers:
  - {trainer: ERM, label: "DINOv2, SGD 0.003", settings: {OPTIM.NAME: sgd}}
  - {trainer: ERM, label: "DINOv2, frozen", settings: {MODEL.BACKBONE.TRAINED_BLOCKS: 0}}
  - {trainer: ERM, label: "DINOv2, 4 blocks, 1e-5", settings: {MODEL.BACKBONE.TRAINED_BLOCKS: 4, OPTIM.LR: 1e-5}}
  - {trainer: ERM, label: "DINOv2, whole, 1e-5", settings: {OPTIM.LR: 1e-5}}
  - {trainer: ERM, label: "DINOv2, whole, 3e-5", settings: {OPTIM.LR: 3e-5}}
  - {trainer: ERM, label: "DINOv2, whole, 1e-4", settings: {OPTIM.LR: 1e-4}}
  - {trainer: ERM, label: ResNet-18, settings: {MODEL.BACKBONE.NAME: resnet18}}
datasets: [pacs]
labels_per_class: [10]
targets: [art_painting]
seeds: [1]
grid:
  TRAINER.ERM.C_OPTIM.LR: [0.01, 0.001]
settings:
  MODEL.BACKBONE.NAME: facebook/dinov2-small
  INPUT.SIZE: 112
  OPTIM.LR_SCHEDULER: cosine_steps
  TRAIN.MAX_STEPS: 200
