# plus.yaml on the small protocol, and each of its parts alone. Report it together with small.yaml, which has SemAlign.
trainers:
  - {trainer: SemAlign, label: "SemAlign, pooled BatchNorm", settings: {TRAINER.SEMALIGN.POOL_BATCH_NORM: True}}
  - {trainer: SemAlign, label: "SemAlign, head from means", settings: {TRAINER.SEMALIGN.HEAD_FROM_MEANS: True}}
  - {trainer: SemAlign, label: "SemAlign, MixStyle", settings: {TRAINER.SEMALIGN.MIX_STYLE: True}}
  - {trainer: SemAlign, label: "SemAlign, plus", config: configs/trainers/SemAlign/plus.yaml}
datasets: [pacs]
labels_per_class: [10]
seeds: [1, 2]
settings:
  INPUT.SIZE: 128
  OPTIM.MAX_EPOCH: 2
