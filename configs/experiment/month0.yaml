# @package _global_
# Legitimate rows from month 0 only, as taking the first ones of a file sorted by month would give.
defaults:
  - override /dataset: baf
dataset:
  negatives_where: {month: 0}
