# Every method on four domains of real digits; a run takes minutes. This is not Digits-DG: see docs/results.md.
# --root must name a folder laid out as <domain>/<digit>/. SC is the stochastic classifier.
trainers:
  - FixMatch
  - {trainer: FixMatch, label: FixMatch + SC, config: configs/trainers/FixMatch/stochastic.yaml}
  - {trainer: SemAlign, label: "SemAlign, no language", config: configs/trainers/SemAlign/no_language.yaml}
  - SemAlign
  - {trainer: SemAlign, label: "SemAlign, random prototypes", config: configs/trainers/SemAlign/plus.yaml}
  - FBCSA
  - DGWM
  - UPCSC
  - FullMatch
  - FreeMatch
  - UPLM
datasets: [folder_paper]
targets: [mnist, mnist_m, svhn, usps]
seeds: [1, 2, 3]
settings:
  DATASET.NUM_LABELED: 300  # 10 labels per class and source domain
  INPUT.SIZE: 48
  OPTIM.LR_SCHEDULER: cosine_steps
  TRAIN.MAX_STEPS: 240
