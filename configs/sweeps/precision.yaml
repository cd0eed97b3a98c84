# Is bf16 as accurate as fp32? On the small protocol; report it with --by TRAIN.PRECISION.
trainers: [FixMatch, SemAlign]
datasets: [pacs]
labels_per_class: [10]
targets: [art_painting, sketch]
seeds: [1]
settings:
  INPUT.SIZE: 128
  OPTIM.MAX_EPOCH: 2
grid:
  TRAIN.PRECISION: [fp32, bf16]
