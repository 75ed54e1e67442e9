# What needs a GPU. These install nothing: they use .venv if there is one, and else the image's own python3.
.PHONY: gpu-check gpu-generator gpu-protocols
GPU_PYTHON = $(if $(filter command,$(origin PYTHON)),$(PYTHON),$(or $(wildcard .venv/bin/python),python3))
FROM_SOURCE = PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON)

gpu-check: ## The CUDA tests, then the benchmarks on a GPU
	$(FROM_SOURCE) -m pytest -m cuda $(shell grep -rl --include='test_*.py' mark.cuda tests)
	$(FROM_SOURCE) scripts/benchmark_latent.py mnist cifar10 ecgan --device cuda --rounds 1
	$(FROM_SOURCE) scripts/benchmark_natural.py --device cuda --images 1000

gpu-generator: ## Train the large CIFAR-10 generator on a GPU, or resume
	$(FROM_SOURCE) -m advattack train dataset=cifar10 model=large_generator device=cuda

gpu-protocols: ## The 30-seed protocols of both datasets on a GPU, with their tables
	$(MAKE) tables OVERRIDES=device=cuda PYTHON=$(GPU_PYTHON)
