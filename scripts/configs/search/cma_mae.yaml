_target_: cma_mae.CmaMae
population: ${oc.select:paper.population,50}
