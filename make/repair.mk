# The figures of docs/repair.md. DEVICE=cuda trains on a GPU, and ROW_SECONDS is each CIFAR-10 row's training time.
.PHONY: repair repair-faces repair-ants repair-cifar10 repair-mnist repair-twins
REPAIRS = $(RUNS)/repair
EACH_SEED = for seed in $$(seq 0 $$(($(or $(SEEDS),3) - 1))); do

repair: repair-faces repair-ants repair-twins repair-mnist repair-cifar10 ## Repairs beside their controls, and compare's false alarms

repair-cifar10: OPTIONS = --seconds $(or $(ROW_SECONDS),300)
repair-faces: OPTIONS = --data "$(REAL_SHIFT)/yale_b"
repair-ants: OPTIONS = --data "$(or $(ANTS_AND_BEES),$(SHARED_DATA)/photos/ants_and_bees)" --unlabeled "$(VALIDATION_IMAGES)"
repair-faces repair-ants repair-cifar10 repair-mnist: repair-%: $(VENV_READY)
	$(EACH_SEED) $(PYTHON) scripts/repair_$*.py "$(REPAIRS)/$*" --seed $$seed --device $(or $(DEVICE),auto) --workers 1 $(OPTIONS) || exit; done
	$(PYTHON) scripts/repair_$*.py "$(REPAIRS)/$*"

repair-twins: $(VENV_READY)
	$(PYTHON) scripts/repair_twins.py "$(REPAIRS)/twins"
