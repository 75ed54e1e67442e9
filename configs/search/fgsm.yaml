_target_: advattack.pixel.attacks.fgsm.Fgsm
epsilon: ${oc.select:paper.epsilon,8}
