# The figures of docs/tasks.md. COCO has val2017/ and annotations/, and FACES a directory for each person.
.PHONY: tasks
COCO ?= $(or $(ADVATTACK_DATA),$(error Set ADVATTACK_DATA, or else COCO and FACES))/coco_val
FACES ?= $(or $(ADVATTACK_DATA),$(error Set ADVATTACK_DATA, or else COCO and FACES))/real_shift/yale_b

tasks: $(VENV_READY) ## Fit a tagger, a segmenter and a face embedding, and evaluate and attack them
	$(PYTHON) scripts/fit_task_heads.py --coco "$(COCO)" --faces "$(FACES)" --output "$(RUNS)/tasks/heads"
	$(PYTHON) scripts/score_tasks.py multilabel segmentation verification function --runs "$(RUNS)/tasks"
