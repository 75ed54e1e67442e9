_target_: advattack.pixel.attacks.cw.CarliniWagner
epsilon: ${oc.select:paper.epsilon,8}
