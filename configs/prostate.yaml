# Prostate T2 MRI, from one hospital to three others. docs/benchmarks.md describes the data.
model:
  path: ${MEDTTA_DATA}/models/prostate_smp
classes: {1: gland}
preprocess: {orientation: LPS, layout: zyx, intensity: zscore, size: [128, 128]}
source:
  train: ${MEDTTA_DATA}/data/prostate/runmc_train
  val: ${MEDTTA_DATA}/data/prostate/runmc_val
sites: # These scans were resampled and lost their spacing, so distances are in voxels.
  bidmc:
    path: ${MEDTTA_DATA}/data/prostate/bidmc
    true_spacing: false
  hk:
    path: ${MEDTTA_DATA}/data/prostate/hk
    true_spacing: false
  ucl:
    path: ${MEDTTA_DATA}/data/prostate/ucl
    true_spacing: false
methods: [source, auto, tsd]
out: ../runs/prostate
