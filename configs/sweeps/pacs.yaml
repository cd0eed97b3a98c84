# The paper's protocol on PACS, where it reports 77.1% for FixMatch and 81.8% for SemAlign.
trainers:
  - FixMatch
  - SemAlign
  - {trainer: SemAlign, label: "SemAlign, random prototypes", config: configs/trainers/SemAlign/plus.yaml}
datasets: [pacs]
labels_per_class: [10]
seeds: [1, 2, 3, 4, 5]
