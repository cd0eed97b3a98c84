# The paper's ablation (Table 2). SC is the stochastic classifier, and Aug stands for the three extra augmentations.
trainers:
  - FixMatch
  - {trainer: FixMatch, label: FixMatch + SC, config: configs/trainers/FixMatch/stochastic.yaml}
  - trainer: SemAlign
    label: SC + L_out
    config: configs/trainers/SemAlign/no_language.yaml
    settings: {TRAINER.SEMALIGN.APPLY_EXTRA_AUG: False}
  - trainer: SemAlign
    label: SC + L_out + Aug
    config: configs/trainers/SemAlign/no_language.yaml
  - trainer: SemAlign
    label: SC + L_out + Aug + L_SA
    settings: {TRAINER.SEMALIGN: {APPLY_CON: False, APPLY_ORTH: False}}
  - trainer: SemAlign
    label: SC + L_out + Aug + L_SA + L_con
    settings: {TRAINER.SEMALIGN.APPLY_ORTH: False}
  - trainer: SemAlign
    label: SC + L_out + Aug + L_SA + L_orth
    settings: {TRAINER.SEMALIGN.APPLY_CON: False}
  - trainer: SemAlign
    label: SC + Aug + L_SA + L_orth + L_con
    settings: {TRAINER.SEMALIGN: {APPLY_EML: False, APPLY_ANL: False}}
  - SemAlign
datasets: [pacs]
labels_per_class: [10]
seeds: [1, 2, 3, 4, 5]
