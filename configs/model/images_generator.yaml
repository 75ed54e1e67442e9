defaults:
  - /model@_global_.teacher: images_teacher
  - _self_
_target_: advattack.training.generator.GeneratorTrainingConfig
architecture: biggan
arguments: {latent_dim: 80, widths: [128, 64, 32, 32]}  # 4x4 up to 32x32; add a width for each doubling
discriminator: [32, 64, 128]
steps: 10000
per_class: 8
drifting: [2.0, 0.3]
agreement: 0.15
augment: {shift: 3, cutout: 0.4, colour: 0.5}
