# Alternative readings of the paper, one at a time, under the protocol of small.yaml. Report the two sweeps together.
trainers:
  - {trainer: SemAlign, label: "SemAlign, T 0.01", settings: {TRAINER.SEMALIGN.TEMPERATURE: 0.01}}
  - {trainer: SemAlign, label: "SemAlign, T 1", settings: {TRAINER.SEMALIGN.TEMPERATURE: 1}}
  - {trainer: SemAlign, label: "SemAlign, soft targets", settings: {TRAINER.SEMALIGN.SA_TARGET: soft}}
  - {trainer: SemAlign, label: "SemAlign, unmasked L_con", settings: {TRAINER.SEMALIGN.MASK_CON: False}}
  - {trainer: SemAlign, label: "SemAlign, unlabeled only", settings: {TRAINER.SEMALIGN.UNLABELED_ONLY: True}}
  - {trainer: SemAlign, label: "SemAlign, k for each domain", settings: {TRAINER.SEMALIGN.K_PER_DOMAIN: True}}
datasets: [pacs]
labels_per_class: [10]
seeds: [1, 2]
settings:
  OPTIM.LR_SCHEDULER: cosine_steps
  TRAIN.MAX_STEPS: 200
