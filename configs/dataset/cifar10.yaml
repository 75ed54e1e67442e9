# @package _global_
dataset:
  _target_: advattack.data.builtin.Cifar10
paper:  # read by the latent searches
  population: 100
  crossover: 0.9
