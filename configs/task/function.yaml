_target_: advattack.tasks.function.FunctionTask
