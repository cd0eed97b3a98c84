# The protocol of digits.yaml at two learning rates, for model selection with `semalign report --select val`.
trainers: [FixMatch, FullMatch, FreeMatch, UPLM]
references: [every_label, probe]
datasets: [folder_paper]
labels_per_class: [10]
grid:
  OPTIM.LR: [0.003, 0.01]
settings:
  INPUT.SIZE: 48
  OPTIM.LR_SCHEDULER: cosine_steps
  TRAIN.MAX_STEPS: 240
