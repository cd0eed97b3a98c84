# The paper's Table 1: 5 methods x 4 benchmarks x 2 label budgets x 4 targets x 5 seeds.
trainers: [FixMatch, StyleMatch, FBCSA, DGWM, SemAlign]
datasets: [pacs, officehome, digitsdg, minidomainnet]
labels_per_class: [5, 10]
seeds: [1, 2, 3, 4, 5]
