_target_: advattack.tabular.searches.CtganSmote
