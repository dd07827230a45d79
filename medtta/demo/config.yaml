# medtta's demo. These scans are SIMULATED: a geometric phantom of the heart, in four made-up
# scanners. Edit this file and run it again with `medtta run config.yaml`.
model:
  path: model.safetensors
  class: monai.networks.nets.BasicUNet
  args: {spatial_dims: 2, in_channels: 1, out_channels: 4, features: [8, 8, 16, 32, 32, 8], norm: batch}
classes: {1: left_ventricle, 2: myocardium, 3: right_ventricle}
preprocess: {orientation: LPS, layout: zyx, intensity: zscore, size: [64, 64]}
source:
  train: data/train
  val: data/val
sites:
  same_scanner: data/same_scanner  # no shift, so there is nothing to gain
  surface_coil: data/surface_coil  # signal fades from the chest wall to the back
  low_field: data/low_field        # noisy and blurred
  high_field: data/high_field      # patchy shading, brighter fat and muscle
methods: [source, auto, tsd, tent]
out: run
