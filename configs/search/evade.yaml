_target_: advattack.tabular.searches.Evade
