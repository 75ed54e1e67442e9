_target_: advattack.evaluation.config.MinStrength
