# @package _global_
defaults:
  - override /search: adaptive
space:
  _target_: advattack.natural.space.Natural
