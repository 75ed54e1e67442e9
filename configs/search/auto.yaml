# @package _global_
search:
  _target_: advattack.pixel.attacks.auto.Auto
  norm: linf
  epsilon: ${oc.select:paper.default_epsilon.${search.norm},null}  # null is the default of the norm
paper:
  default_epsilon:
    linf: ${oc.select:paper.epsilon,8}
