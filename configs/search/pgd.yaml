_target_: advattack.pixel.attacks.pgd.Pgd
epsilon: ${oc.select:paper.epsilon,8}
