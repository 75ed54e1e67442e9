# @package _global_
defaults:
  - override /search: fgsm_gradcam
dataset:
  _target_: advattack.data.olivetti.Olivetti
paper:  # read by the pixel attacks
  epsilon: 24
