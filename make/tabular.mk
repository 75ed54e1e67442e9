.PHONY: fraud fraud-repair benchmark-tabular

FRAUD_RUNS = $(RUNS)/fraud
# BAF=FILE names your Base.csv; without it, the file is looked for under ADVATTACK_DATA.
FRAUD_SETTINGS = dataset=baf seeds=$(or $(SEEDS),10) $(if $(BAF),dataset.path="$(BAF)")
# The licence forbids publishing rows, and report.html shows some. These files hold none.
SYNTHESIS_TABLES = table2 table3 table4 table5 controls
EVASION_TABLES = evasion changed_columns accuracy transfer

# $(call fraud_run,NAME,SETTINGS,TABLES,FIGURE)
define fraud_run
	$(RUN) $(FRAUD_SETTINGS) $(2) output=$(FRAUD_RUNS)/$(1)
	$(ADVATTACK) analyze $(FRAUD_RUNS)/$(1)
	mkdir -p $(PUBLISH)/fraud/$(1)
	cp $(addprefix $(FRAUD_RUNS)/$(1)/,summary.json analysis/figures/$(4).png $(3:%=analysis/tables/%.md)) \
		$(PUBLISH)/fraud/$(1)
endef

fraud: $(DEV_READY) ## CTGAN and SMOTE on Bank Account Fraud (Tables 2 to 5), the month-0 preset, and evade
	$(call fraud_run,random,search=ctgan_smote,$(SYNTHESIS_TABLES),accuracy)
	$(call fraud_run,month0,experiment=month0,$(SYNTHESIS_TABLES),accuracy)
	$(call fraud_run,evade,search=evade,$(EVASION_TABLES),evasion_by_k)

fraud-repair: $(VENV_READY) ## repair the default models on Bank Account Fraud, beside a control
	$(RUN) dataset=baf search=evade search.retrain=false search.control_rows=0 seeds=$(or $(SEEDS),5) \
		$(if $(BAF),dataset.path="$(BAF)") output=$(FRAUD_RUNS)/original
	$(ADVATTACK) repair $(FRAUD_RUNS)/original --to $(FRAUD_RUNS)/rows.parquet

benchmark-tabular: $(PEERS_READY)
	$(PYTHON) scripts/benchmark_tabular.py
