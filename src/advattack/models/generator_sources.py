"""The options of `generator=`. Torch is imported only to load one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, Literal

from advattack.errors import AdvattackError
from advattack.files import hash_file, require_file
from advattack.models.interface import Range
from advattack.settings import Count, UserPath, settings

if TYPE_CHECKING:
    import torch
    from torch import nn

    from advattack.models.generator import Generator


@settings
class GeneratorSource(ABC):
    """Describes where a generator comes from. `kind` is its name in the config group."""

    kind: ClassVar[str]

    @abstractmethod
    def load(self, dataset: str, device: torch.device) -> Generator:
        """Load the model. A torch model is returned on the CPU.

        Args:
            dataset: The dataset's `kind`, which selects a bundled model.
            device: The device of an ONNX Runtime session.
        """


@settings
class BundledGenerator(GeneratorSource):
    """The generator that the package includes for a dataset."""

    kind = "shipped"

    def load(self, dataset: str, device: torch.device) -> Generator:
        from advattack.models.trained import get_bundled_path

        return TrainedGenerator(path=get_bundled_path(dataset, "generator", "generator")).load(
            dataset, device
        )


@settings
class TrainedGenerator(GeneratorSource):
    """A file that `advattack train` wrote."""

    kind = "trained"
    path: UserPath

    def load(self, dataset: str, device: torch.device) -> Generator:
        from advattack.models.generator import Generator
        from advattack.models.trained import load_trained

        network, architecture_spec = load_trained(require_file(self.path, "generator.path"))
        if "latent_dim" not in architecture_spec.arguments:
            raise AdvattackError(f"{self.path} is a classifier. Give generator.path a generator.")
        return Generator(
            network,
            latent_dim=architecture_spec.arguments["latent_dim"],
            output_range=(-1, 1),
            truncation=architecture_spec.truncation,
            class_names=tuple(architecture_spec.class_names),
            fingerprint=hash_file(self.path),
        )


@settings
class EcganGenerator(GeneratorSource):
    """A published ECGAN checkpoint for CIFAR-10."""

    kind = "ecgan"
    path: UserPath

    def load(self, dataset: str, device: torch.device) -> Generator:
        from advattack.models.ecgan import load_ecgan
        from advattack.models.generator import Generator

        network = load_ecgan(require_file(self.path, "generator.path"))
        classes = network.shared.num_embeddings
        return Generator(
            network, latent_dim=80, output_range=(-1, 1), classes=classes, fingerprint=hash_file(self.path)
        )


@settings
class _CustomGenerator(GeneratorSource):
    output_range: Range = (0.0, 1.0)
    layout: Literal["nchw", "nhwc"] = "nchw"
    classes: Count | None = None  # by default as many as the classifier has

    def _wrap_network(self, network: nn.Module, latent_dim: int, fingerprint: str) -> Generator:
        from advattack.models.generator import Generator

        return Generator(
            network,
            latent_dim=latent_dim,
            output_range=self.output_range,
            layout=self.layout,
            classes=self.classes,
            fingerprint=fingerprint,
        )


@settings
class TorchGenerator(_CustomGenerator):
    """A torch module that `factory`, written as package.module:function, returns."""

    kind = "torch"
    factory: str | None = None  # a .pt2 file in `weights` needs none
    latent_dim: Count
    weights: UserPath | None = None

    def load(self, dataset: str, device: torch.device) -> Generator:
        from advattack.models.loading import build_module, hash_module

        network = build_module(self.factory, self.weights, "generator")
        return self._wrap_network(network, self.latent_dim, hash_module(network))


@settings
class OnnxGenerator(_CustomGenerator):
    """An ONNX file with two inputs: the latents and the labels."""

    kind = "onnx"
    path: UserPath
    latent_dim: Count | None = None  # by default as the file declares it

    def load(self, dataset: str, device: torch.device) -> Generator:
        from advattack.models.black_box import OnnxModel

        network = OnnxModel(require_file(self.path, "generator.path"), device)
        if len(network.inputs) != 2:
            raise AdvattackError(
                f"{self.path} has {len(network.inputs)} inputs. A generator has two: z and label."
            )
        if not isinstance(latent_dim := self.latent_dim or network.inputs[0].shape[1], int):
            raise AdvattackError(f"{self.path} does not declare its latent's size. Set generator.latent_dim.")
        return self._wrap_network(network, latent_dim, network.fingerprint)


@settings
class InMemoryGenerator(_CustomGenerator):
    """A torch module, passed from Python."""

    kind = "live"
    model: object
    latent_dim: Count

    def load(self, dataset: str, device: torch.device) -> Generator:
        from torch import nn

        from advattack.models.loading import copy_frozen, hash_module

        if not isinstance(self.model, nn.Module):
            raise AdvattackError(
                f"The generator ({self.model!s:.60}) is not a torch module. Pass it from Python."
            )
        network = copy_frozen(self.model)
        return self._wrap_network(network, self.latent_dim, hash_module(network))
