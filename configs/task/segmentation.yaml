_target_: advattack.tasks.segmentation.Segmentation
