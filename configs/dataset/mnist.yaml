# @package _global_
dataset:
  _target_: advattack.data.builtin.Mnist
paper:  # read by the pixel attacks
  epsilon: 26
