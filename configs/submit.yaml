# `advattack submit` reads this for its cluster.* settings, and config.yaml for the experiment.
defaults:
  - cluster: slurm
