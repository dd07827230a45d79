# TSD's ablation: its two losses and its two filters, added one at a time.
model:
  path: ../../medtta-demo/model.safetensors  # run `medtta demo` first, or name your own
  class: monai.networks.nets.BasicUNet
  args: {spatial_dims: 2, in_channels: 1, out_channels: 4, features: [8, 8, 16, 32, 32, 8], norm: batch}
preprocess: {orientation: LPS, layout: zyx, intensity: zscore, size: [64, 64]}
source:
  train: ../../medtta-demo/data/train
sites:
  surface_coil: ../../medtta-demo/data/surface_coil
  low_field: ../../medtta-demo/data/low_field
  high_field: ../../medtta-demo/data/high_field

methods:
  - {name: tsd, label: distillation, mslc: 0, entropy_filter: false, consistency_filter: false}
  - {name: tsd, label: with_entropy_filter, mslc: 0, consistency_filter: false}
  - {name: tsd, label: with_both_filters, mslc: 0}
  - {name: tsd, label: with_filters_and_mslc}
  - {name: tsd, label: mslc_alone, distillation: false}
out: ../../runs/tsd_ablation
