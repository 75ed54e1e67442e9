# The figures of docs/detection.md. COCO has val2017/ and annotations/instances_val2017.json.
.PHONY: detection benchmark-detection
COCO ?= $(or $(ADVATTACK_DATA),$(error Set COCO to a directory of COCO's validation set))/coco_val
SCORE_DETECTION = $(PYTHON) scripts/score_detection.py --coco "$(COCO)" --runs "$(RUNS)/detection"

detection: $(DEV_READY) ## DETR's mAP beside pycocotools, and the objects that it loses beside their control
	$(SCORE_DETECTION) map --images 206
	$(SCORE_DETECTION) search --images 30
	$(SCORE_DETECTION) shrink sheets --images 25

benchmark-detection: $(DEV_READY) ## Lost objects a CPU minute, beside a worst-of-k script
	$(SCORE_DETECTION) speed --images 30
