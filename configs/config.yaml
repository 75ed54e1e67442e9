# `advattack run`. A setting that no file names keeps its class's default; `--cfg` prints them all.
defaults:
  - _self_
  - search: ea
  - fitness: null
  - task: null
  - classifier: null
  - generator: null
  - dataset: mnist
  - space: generator
  - experiment: null
