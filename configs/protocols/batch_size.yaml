# TTN's protocol: batch sizes from 1 to 32, on shuffled slices.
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

order: shuffled
methods:
  - {name: bn, grid: {batch_size: [1, 2, 4, 8, 16, 32]}}
  - {name: ttn, grid: {batch_size: [1, 2, 4, 8, 16, 32]}}
out: ../../runs/batch_size
