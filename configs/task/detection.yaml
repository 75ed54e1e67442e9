_target_: advattack.tasks.detection.task.Detection
