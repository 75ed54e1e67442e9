# The report's benchmark. It needs Chromium, and PHOTOS as in natural.mk.
.PHONY: benchmark-report

benchmark-report: $(DEV_READY) ## Size and speed of the page of 5,000 failures
	$(PYTHON) scripts/benchmark_report.py --photos "$(PHOTOS)"
