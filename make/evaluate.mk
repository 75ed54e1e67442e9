# The figures of docs/evaluate.md.
.PHONY: profiles min-strength real-shift benchmark-evaluation
SHARED_DATA = $(or $(ADVATTACK_DATA),$(error Set ADVATTACK_DATA, or else VALIDATION_IMAGES and REAL_SHIFT))
VALIDATION_IMAGES ?= $(SHARED_DATA)/photos/imagenet_val/images
REAL_SHIFT ?= $(SHARED_DATA)/real_shift
PROFILED_MODELS = resnet18.a1_in1k,resnet50.a1_in1k,mobilenetv3_large_100.ra_in1k,mobilenetv3_small_100.lamb_in1k

profiles: $(VENV_READY) ## The robustness profiles and ranking of four hub models
	$(ADVATTACK) evaluate dataset=images "dataset.path=$(VALIDATION_IMAGES)" images=100 classifier=hub classifier.name=$(PROFILED_MODELS) "output=$(RUNS)/profiles"

min-strength: $(PEERS_READY) ## How tight the minimum strength is, beside random search, TPE and CMA-ES
	$(PYTHON) scripts/score_min_strength.py --images "$(VALIDATION_IMAGES)" --runs "$(RUNS)/min-strength"

real-shift: $(VENV_READY) ## Train 48 small models, and correlate their figures with accuracy under real shifts
	$(PYTHON) scripts/score_real_shift.py yale_b eth80 --data "$(REAL_SHIFT)" --runs "$(RUNS)/real-shift"

benchmark-evaluation: $(VENV_READY) ## The speed of evaluate, beside a torchvision script
	$(PYTHON) scripts/benchmark_evaluation.py --images "$(VALIDATION_IMAGES)"
