_target_: advattack.tasks.classification.Classification
