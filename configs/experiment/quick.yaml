# @package _global_
# Any dataset and search, in under a minute on a laptop.
when:
  latent:
    seeds: 2
    search: {generations: 50}
  guided:
    seeds: 1
  latent cifar10:
    seeds: 1
    search: {population: 30, generations: 12}
  latent images:
    seeds: 1
    search: {population: 30, generations: 12}
  natural:
    images: 20
  tabular:
    dataset: {per_class: 1000, stand_in: true}
  ctgan_smote:
    search: {epochs: 20, ctgan: if_installed}
  pixel:
    images: 16
    search: {sweep: [0, 4]}
  pixel cifar10:
    images: 10
  fgsm_gradcam:
    search: {steps: 15}
  pgd:
    search: {steps: 10}
  cw:
    search: {steps: 30, searches: 3, sweep: []}
