_target_: advattack.latent.searches.ea.Ea
population: ${oc.select:paper.population,50}
crossover: ${oc.select:paper.crossover,0.75}
