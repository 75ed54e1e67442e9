# @package _global_
dataset:
  _target_: advattack.data.in_memory_images.InMemoryImages
