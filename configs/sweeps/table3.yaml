# The paper's Table 3: the time of an epoch. Run it on an idle machine, and report it with --time.
trainers: [FixMatch, StyleMatch, SemAlign]
datasets: [pacs]
labels_per_class: [10]
seeds: [1]
settings:
  OPTIM.MAX_EPOCH: 3
