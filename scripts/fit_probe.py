"""Fit the probe that is bundled for CIFAR-10. It takes about three minutes on one core."""

from advattack.data.builtin import Cifar10
from advattack.validation.embeddings import load_embedder
from advattack.validation.fitting import BUNDLED_PROBES, fit_probe
from advattack.validation.probe import SIDE

images = Cifar10().load("train")
probe = fit_probe(images, len(images.class_names), images.pixels.shape[1:], load_embedder(SIDE), count=10_000)
probe.save(BUNDLED_PROBES / "cifar10.safetensors")
print(probe.calibration)
