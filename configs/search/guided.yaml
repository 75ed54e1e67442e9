_target_: advattack.latent.searches.guided.Guided
population: ${oc.select:paper.population,50}
