# The protocol of digits.yaml with 1, 3 and 10 labels per class. Plot the results with `semalign report --plot`.
trainers: [FixMatch, SemAlign]
datasets: [folder_paper]
labels_per_class: [1, 3, 10]
settings:
  INPUT.SIZE: 48
  OPTIM.LR_SCHEDULER: cosine_steps
  TRAIN.MAX_STEPS: 240
