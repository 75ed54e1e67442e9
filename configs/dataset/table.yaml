# @package _global_
defaults:
  - override /search: evade
dataset:
  _target_: advattack.data.tables.CustomTable
