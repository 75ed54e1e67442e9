# @package _global_
defaults:
  - override /search: evade
dataset:
  _target_: advattack.data.tables.Adult
  label: income
  # Our judgement of what a person can change in a few years. education is tied to education_num.
  mutable: [age, education_num, workclass, occupation, hours_per_week, capital_gain, capital_loss]
  columns:
    age: {direction: up, max_change: 5}
    education_num: {direction: up}
    hours_per_week: {max_change: 10}
