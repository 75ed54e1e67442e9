_target_: advattack.pixel.attacks.pgd.FgsmGradcam
epsilon: ${oc.select:paper.epsilon,8}
