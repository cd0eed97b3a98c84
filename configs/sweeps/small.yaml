# The small protocol: PACS at 128 px for two epochs, which fits two CPU cores. Its accuracies are not Table 1's.
trainers:
  - ERM
  - FixMatch
  - {trainer: FixMatch, label: FixMatch + SC, config: configs/trainers/FixMatch/stochastic.yaml}
  - {trainer: SemAlign, label: "SemAlign, no language", config: configs/trainers/SemAlign/no_language.yaml}
  - SemAlign
  - {trainer: SemAlign, label: "SemAlign, shuffled names", settings: {TRAINER.SEMALIGN.PROTOTYPES: shuffled}}
  - {trainer: SemAlign, label: "SemAlign, random prototypes", settings: {TRAINER.SEMALIGN.PROTOTYPES: random}}
  - FBCSA
  - DGWM
  - UPCSC
datasets: [pacs]
labels_per_class: [10]
seeds: [1, 2]
settings:
  INPUT.SIZE: 128
  OPTIM.MAX_EPOCH: 2
