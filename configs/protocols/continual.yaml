# CoTTA's protocol: the sites in turn, again and again, with no reset.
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
  # Last in each round, so that its Dice shows what was forgotten.
  validation: ../../medtta-demo/data/same_scanner

reset: never
rounds: 3
methods: [cotta, tent, {name: tent, label: tent_ttn, norm: ttn, order: interleaved}, ttn, tsd]
out: ../../runs/continual
