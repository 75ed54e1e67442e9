# @package _global_
# The latent-search paper's parameter study. Generations 200 and 300 are prefixes of 400, so these 27
# experiments stand for its 81 configurations. Give `output=DIR`, then rank them with `advattack analyze DIR`.
defaults:
  - override /search: ea
sweep:
  search:
    population: [50, 100, 200]
    crossover: [0.6, 0.75, 0.9]
    mutation: [0.001, 0.01, 0.1]
search:
  generations: 400
audit: false
store:
  latents: none
