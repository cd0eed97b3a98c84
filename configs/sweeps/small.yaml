# A short version of the paper's ablation (Table 2) on PACS: the same image size, but 200 steps, which is about a
# ninth of its schedule. SC is the stochastic classifier.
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
