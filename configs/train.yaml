# `advattack train`. `model=victim` picks model/<dataset>_victim.yaml.
defaults:
  - _self_
  - search: null
  - dataset: mnist
  - model: null
