_target_: advattack.latent.searches.random.RandomSampling
population: ${oc.select:paper.population,50}
