# For an hour or two of a large GPU.
defaults:
  - cifar10_generator
  - _self_
arguments: {widths: [384, 384, 256, 128]}
discriminator: [128, 256, 512]
steps: 200000
learning_rate: 2.0e-4
drifting: [2.0, 0.1]
