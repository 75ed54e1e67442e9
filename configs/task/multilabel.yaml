_target_: advattack.tasks.multilabel.Multilabel
