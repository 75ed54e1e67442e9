# Training, and the latent benchmark.
.PHONY: models-mnist models-cifar10 benchmark-latent
WEIGHTS := src/advattack/models/weights

models-mnist: $(VENV_READY) ## Train the MNIST models, or resume, and bundle them
	$(ADVATTACK) train dataset=mnist model=victim,judge1,judge2,guide,generator
	cp $(foreach role,victim judge1 judge2 guide generator,results/models/mnist_$(role).safetensors) $(WEIGHTS)

models-cifar10: $(VENV_READY) ## The same for CIFAR-10; meant for a GPU
	$(ADVATTACK) train dataset=cifar10 model=victim,judge1,guide,generator
	cp $(foreach role,victim judge1 generator,results/models/cifar10_$(role).safetensors) $(WEIGHTS)
	$(PYTHON) scripts/teach_blobs.py results/models/cifar10_guide.safetensors --to $(WEIGHTS)/cifar10_guide.safetensors

benchmark-latent: $(VENV_READY) ## Queries a second on a CPU, beside PyGAD
	$(PYTHON) scripts/benchmark_latent.py mnist own cifar10
