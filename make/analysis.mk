# The latent-search paper's tables, figures and parameter study. A finished run is not repeated.
# SEARCHES are SEARCH-FITNESS pairs. OVERRIDES go to every run: give them their own RUNS and PUBLISH.
SEARCHES ?= ea-f1 ea-f2 mils-f2 random-f2
TUNING_DATASETS ?= mnist
OVERRIDES ?=

PAPER_DATASETS := mnist cifar10
MNIST_TABLES := 1 2 3 4 5 11
CIFAR10_TABLES := 6 7 8 9 10 12
PAPER_TABLES := $(addprefix table-,$(MNIST_TABLES) $(CIFAR10_TABLES))
PAPER_SETTINGS = seeds=$(or $(SEEDS),30) $(OVERRIDES)
ANALYSES = $(RUNS)/analysis

# $(call publish,NAME): of a whole analysis, only the report, its images and its source data are published.
define publish
mkdir -p "$(PUBLISH)/$(1)"
cd "$(PUBLISH)/$(1)" && rm -f figures/*.png tables/*.png data/*.csv
(cd "$(ANALYSES)/$(1)" && find . -name report.md -o -name '*.png' -o -path '*/data/*.csv' -o -name 'tuning-*.csv' \
	| tar cf - -T -) | tar xf - -C "$(PUBLISH)/$(1)"
endef

.PHONY: tables figures tuning benchmark-analysis $(PAPER_TABLES)
.PHONY: $(addprefix tables-,$(PAPER_DATASETS)) $(addprefix figures-,$(PAPER_DATASETS))

tables: $(addprefix tables-,$(PAPER_DATASETS)) ## Tables 1 to 12 of the latent-search paper (also tables-mnist, table-N)
figures: $(addprefix figures-,$(PAPER_DATASETS)) ## Its Figures 1 to 4 (also figures-mnist)

$(addprefix figures-,$(PAPER_DATASETS)): figures-%: tables-%

$(addprefix tables-,$(PAPER_DATASETS)): tables-%: $(VENV_READY)
	for pair in $(SEARCHES); do \
		$(RUN) dataset=$* search=$${pair%-*} fitness=$${pair##*-} $(PAPER_SETTINGS) output="$(RUNS)/$*-$$pair" || exit; \
	done
	$(ADVATTACK) analyze $(foreach pair,$(SEARCHES),"$(RUNS)/$*-$(pair)") --to "$(ANALYSES)/$*"
	$(call publish,$*)
	mkdir -p "$(PUBLISH)/$*/summaries"
	for pair in $(SEARCHES); do cp "$(RUNS)/$*-$$pair/summary.json" "$(PUBLISH)/$*/summaries/$*-$$pair.json"; done

$(addprefix table-,$(MNIST_TABLES)): table-%: tables-mnist
	@cat "$(ANALYSES)/mnist/tables/table-$$(printf %02d $*).md"

$(addprefix table-,$(CIFAR10_TABLES)): table-%: tables-cifar10
	@cat "$(ANALYSES)/cifar10/tables/table-$$(printf %02d $*).md"

tuning: $(VENV_READY) ## Its parameter study: 81 configurations, ranked by Friedman's test
	for dataset in $(TUNING_DATASETS); do \
		$(RUN) experiment=tuning dataset=$$dataset $(PAPER_SETTINGS) output="$(RUNS)/$$dataset-tuning" || exit; \
	done
	$(ADVATTACK) analyze $(foreach dataset,$(TUNING_DATASETS),"$(RUNS)/$(dataset)-tuning") --to "$(ANALYSES)/tuning"
	$(call publish,tuning)

benchmark-analysis: $(VENV_READY) ## Time and memory of `analyze` on 24 million rows
	$(PYTHON) scripts/benchmark_analysis.py
