# The paper's Table 2 on PACS, at its image size but for 200 steps, about a ninth of its schedule. SC is the stochastic head.
trainers:
  - FixMatch
  - {trainer: FixMatch, label: FixMatch + SC, config: configs/trainers/FixMatch/stochastic.yaml}
  - {trainer: SemAlign, label: "SemAlign, no language", config: configs/trainers/SemAlign/no_language.yaml}
  - SemAlign
  - {trainer: SemAlign, label: "SemAlign, shuffled names", settings: {TRAINER.SEMALIGN.PROTOTYPES: shuffled}}
datasets: [pacs]
labels_per_class: [10]
seeds: [1, 2]
settings:
  OPTIM.LR_SCHEDULER: cosine_steps
  TRAIN.MAX_STEPS: 200
