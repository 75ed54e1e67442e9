_target_: advattack.training.generator.GeneratorTrainingConfig
architecture: dcgan
arguments: {latent_dim: 100, widths: [32, 32], hidden: 256}
discriminator: [16, 32, 48]
steps: 20000
per_class: 12
learning_rate: 6.0e-4
