# @package _global_
dataset:
  _target_: advattack.data.image_directory.ImageDirectory
