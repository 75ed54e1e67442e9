# `search=guided` beside the other searches.
.PHONY: guided guided-mnist guided-cifar10 guided-target guided-labels
GUIDED = $(RUNS)/guided
GUIDED_SEEDS = seeds=$(or $(SEEDS),1)

define publish_guided_counts
mkdir -p "$(PUBLISH)/guided/$(1)"
for run in "$(GUIDED)/$(1)"/*/; do cp "$$run/summary.json" "$(PUBLISH)/guided/$(1)/$$(basename "$$run").json"; done
endef

define publish_guided_report
$(ADVATTACK) analyze "$(GUIDED)/$(1)" --to "$(ANALYSES)/guided/$(1)"
$(call publish,guided/$(1))
$(PYTHON) scripts/show_attacks.py "$(GUIDED)/$(1)/search=ea" "$(GUIDED)/$(1)/search=guided" --to "$(PUBLISH)/guided/$(1).png"
endef

guided: guided-mnist guided-cifar10 guided-target guided-labels ## Our search beside the others

guided-mnist: $(PEERS_READY)
	$(RUN) search=guided,ea $(GUIDED_SEEDS) output="$(GUIDED)/mnist"
	PYTHONPATH=scripts:src $(ADVATTACK) run --config-dir scripts/configs search=cma_mae $(GUIDED_SEEDS) \
		output="$(GUIDED)/mnist/search=cma_mae"
	$(call publish_guided_report,mnist)

guided-cifar10: $(VENV_READY)
	$(RUN) dataset=cifar10 search=guided,ea search.generations=40 $(GUIDED_SEEDS) output="$(GUIDED)/cifar10"
	$(call publish_guided_report,cifar10)

guided-target: $(VENV_READY)
	$(RUN) search=guided,ea target=8 'labels=[3]' $(GUIDED_SEEDS) output="$(GUIDED)/target"
	$(call publish_guided_counts,target)

guided-labels: $(VENV_READY)
	$(RUN) search=guided classifier.outputs=labels 'labels=[0,3,6,9]' $(GUIDED_SEEDS) output="$(GUIDED)/labels/search=guided"
	$(call publish_guided_counts,labels)
