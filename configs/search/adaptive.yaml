_target_: advattack.natural.adaptive.Adaptive
