_target_: advattack.tasks.verification.Verification
