.PHONY: faces benchmark-pixel benchmark-autoattack agreement-pixel agreement-pipelines

FACES_RUN = $(RUNS)/faces
# The faces are not ours, so one sheet of them is published, with its credit, and the report is not.
FACES_PUBLISHED = figures/accuracy_by_epsilon.png tables/mistakes.png tables/mistakes.md \
	$(foreach table,accuracy differences outcomes masks paper,tables/$(table).md tables/$(table).csv)

faces: $(VENV_READY) ## FGSM with Grad-CAM on the Olivetti faces, beside its controls
	$(RUN) dataset=olivetti seeds=$(or $(SEEDS),3) output=$(FACES_RUN)
	$(ADVATTACK) analyze $(FACES_RUN)
	mkdir -p $(PUBLISH)/faces
	cp $(FACES_RUN)/summary.json $(addprefix $(FACES_RUN)/analysis/,$(FACES_PUBLISHED)) $(PUBLISH)/faces

benchmark-pixel: $(VENV_READY)
	$(PYTHON) scripts/benchmark_pixel.py

benchmark-autoattack: $(PEERS_READY) ## search=auto and square beside AutoAttack; START and COUNT choose the test images
	$(PYTHON) scripts/benchmark_autoattack.py --start $(or $(START),0) --count $(or $(COUNT),500)

agreement-pixel: $(VENV_READY) ## The pixel attacks' strength beside Foolbox's
	ADVATTACK_THOROUGH=1 $(PYTHON) -m pytest --quiet --capture=no --no-skips tests/pixel/test_peers.py

agreement-pipelines: $(VENV_READY) ## Published models beside their libraries' pipelines, on PHOTOS=a directory of ImageNet classes
	$(PYTHON) scripts/check_pipelines.py $(PHOTOS) resnet18.a1_in1k:500:32 \
		microsoft/resnet-50:200:12 google/vit-base-patch16-224:50:5
