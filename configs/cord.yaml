# Spinal cord T2* MRI at four other sites. docs/benchmarks.md describes the data.
model:
  path: ${MEDTTA_DATA}/models/cord_monai.pt
  class: monai.networks.nets.BasicUNet
  args:
    spatial_dims: 2
    in_channels: 1
    out_channels: 3
    features: [16, 16, 32, 64, 96, 16]
    norm: batch
classes: {1: white_matter, 2: grey_matter}
preprocess: {orientation: LPS, layout: zyx, intensity: zscore, size: [128, 128]}
source:
  train: ${MEDTTA_DATA}/data/cord/source_train
sites:
  juntendo: ${MEDTTA_DATA}/data/cord/juntendo
  milan:
    path: ${MEDTTA_DATA}/data/cord/milan
    patient: 'sub-\d+' # two scans of one person
  nwu: ${MEDTTA_DATA}/data/cord/nwu
  philips: ${MEDTTA_DATA}/data/cord/philips
methods: [source, auto, tsd]
out: ../runs/cord
