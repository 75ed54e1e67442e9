_target_: advattack.latent.fitness.F2
