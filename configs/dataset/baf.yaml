# @package _global_
defaults:
  - override /search: ctgan_smote
dataset:
  _target_: advattack.data.tables.Baf
  label: fraud_bool
  mutable:  # our judgement of what an applicant can choose or misstate
    - name_email_similarity
    - email_is_free
    - device_os
    - keep_alive_session
    - source
    - payment_type
    - intended_balcon_amount
    - proposed_credit_limit
    - income
    - employment_status
    - housing_status
    - current_address_months_count
  columns:
    proposed_credit_limit: {direction: up}  # a lower limit would defeat the fraud
    income: {max_change: 0.2}  # a larger misstatement would fail document verification
    current_address_months_count: {max_change: 24}
