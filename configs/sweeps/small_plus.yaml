# Additions to SemAlign on the small protocol. Report it together with small.yaml, which has SemAlign.
trainers:
  - trainer: SemAlign
    label: SemAlign, average + MixStyle
    settings: {TRAINER.SEMALIGN.AVERAGE_LAST: 0.25, TRAINER.SEMALIGN.MIX_STYLE: True}
datasets: [pacs]
labels_per_class: [10]
seeds: [1, 2]
settings:
  INPUT.SIZE: 128
  OPTIM.MAX_EPOCH: 2
