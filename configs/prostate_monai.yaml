# The scans of prostate.yaml, with MONAI's default UNet: instance norm, and no linear head.
model:
  path: ${MEDTTA_DATA}/models/prostate_monai.pth
  class: monai.networks.nets.UNet
  args:
    spatial_dims: 2
    in_channels: 1
    out_channels: 2
    channels: [16, 32, 64, 128, 192]
    strides: [2, 2, 2, 2]
    num_res_units: 2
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
out: ../runs/prostate_monai
