defaults:
  - /model@_global_.teacher: cifar10_teacher
  - _self_
_target_: advattack.training.generator.GeneratorTrainingConfig
architecture: biggan
arguments: {latent_dim: 80, widths: [256, 256, 128, 64]}
discriminator: [64, 128, 256]
steps: 26000
per_class: 32
drifting: [2.0, 0.3]
agreement: 0.15
flip: true
augment: {shift: 4, cutout: 0.4, colour: 0.5}
truncation: 0.9
emphasis: 0.15
