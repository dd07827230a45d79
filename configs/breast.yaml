# Breast ultrasound, from Poland to Spain. docs/benchmarks.md describes the data.
model:
  path: ${MEDTTA_DATA}/models/breast_smp
classes: {1: lesion}
preprocess: {orientation: LPS, layout: zyx, intensity: zscore, size: [128, 128]}
source:
  train: ${MEDTTA_DATA}/data/breast/poland_train
  val: ${MEDTTA_DATA}/data/breast/poland_val
sites:
  spain:
    path: ${MEDTTA_DATA}/data/breast/spain
    patient: '^.{4}' # a file name's first four letters
    true_spacing: false
methods: [source, auto, tsd]
out: ../runs/breast
