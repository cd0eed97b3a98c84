# The paper's Table 3: the time per epoch. Run it on an idle machine, then use `semalign report --time`.
trainers: [FixMatch, StyleMatch, SemAlign]
datasets: [pacs]
labels_per_class: [10]
seeds: [1]
settings:
  OPTIM.MAX_EPOCH: 3
