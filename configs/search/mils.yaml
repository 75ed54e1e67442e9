_target_: advattack.latent.searches.mils.Mils
population: ${oc.select:paper.population,50}
