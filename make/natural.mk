# The natural space's figures. PHOTOS has ImageNet images, in a directory for each WordNet id.
.PHONY: natural benchmark-natural
PHOTOS ?= $(or $(ADVATTACK_DATA),$(error Set PHOTOS to a directory of ImageNet images))/photos/imagenet

natural: $(DEV_READY) ## Natural adversarial examples of ResNet18, ResNet50 and two CIFAR-10 models, beside their controls
	$(PYTHON) scripts/score_natural.py resnet18 resnet50 cifar10 cifar10-guide --photos "$(PHOTOS)" --runs "$(RUNS)/natural"

benchmark-natural: $(PEERS_READY) ## First failures a second, beside torchvision and Optuna
	$(PYTHON) scripts/benchmark_natural.py --photos "$(PHOTOS)"
