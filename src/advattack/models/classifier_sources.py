"""The options of `classifier=`, `guide=` and `judges.NAME=`. Torch is imported only to load one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

from advattack.models.classifier_options import PretrainedOptions, PublishedOptions
from advattack.models.interface import Interface
from advattack.settings import UserPath, settings

if TYPE_CHECKING:
    import torch

    from advattack.models.classifier import Classifier

PUBLIC_RESNETS = (
    "https://raw.githubusercontent.com/akamaster/pytorch_resnet_cifar10/"
    "d5489e8995e81e91ce6b1d69dcc98ad579b0b153/pretrained_models"
)


@settings
class ClassifierSource(ABC):
    """Describes where a classifier comes from. `kind` is its name in the config group."""

    kind: ClassVar[str]

    @abstractmethod
    def load(self, dataset: str, device: torch.device, name: str = "classifier") -> Classifier:
        """Load the model. A torch model is returned on the CPU.

        Args:
            dataset: The dataset's `kind`, which selects a bundled model.
            device: The device of an ONNX Runtime session.
            name: The setting that chose this source, for messages.

        Raises:
            AdvattackError: The model cannot be loaded, or does not match the settings.
        """


@settings
class BundledClassifier(ClassifierSource, PretrainedOptions):
    """The model that the package includes for a dataset and a `role`."""

    kind = "shipped"
    role: str = "victim"

    def load(self, dataset: str, device: torch.device, name: str = "classifier") -> Classifier:
        from advattack.models.classifier_loaders import load_bundled

        return load_bundled(dataset, self.role, self, name)


@settings
class TrainedClassifier(ClassifierSource, PretrainedOptions):
    """A file that `advattack train` wrote."""

    kind = "trained"
    path: UserPath

    def load(self, dataset: str, device: torch.device, name: str = "classifier") -> Classifier:
        from advattack.models.classifier_loaders import load_trained_file

        return load_trained_file(self.path, self, name)


@settings
class PublicResnet56Classifier(ClassifierSource, PretrainedOptions):
    """Y. Idelbayev's CIFAR-10 ResNet56 (BSD-2)."""

    kind = "resnet56_public"
    url: str = f"{PUBLIC_RESNETS}/resnet56-4bfd9763.th"

    def load(self, dataset: str, device: torch.device, name: str = "classifier") -> Classifier:
        from advattack.models.classifier_loaders import load_public_resnet56

        return load_public_resnet56(self.url, self, name)


@settings
class HubClassifier(ClassifierSource, PublishedOptions):
    """A timm model, or a transformers model if `name` is OWNER/MODEL with an owner other than timm."""

    kind = "hub"

    def load(self, dataset: str, device: torch.device, name: str = "classifier") -> Classifier:
        from advattack.models.published import load_hub

        return load_hub(self, name)


@settings
class TransformersClassifier(ClassifierSource, PublishedOptions):
    """A Hugging Face image classifier. `name` may be a directory that `save_pretrained` wrote."""

    kind = "transformers"

    def load(self, dataset: str, device: torch.device, name: str = "classifier") -> Classifier:
        from advattack.models.published import load_transformers

        return load_transformers(self, name)


@settings
class TorchClassifier(ClassifierSource, Interface):
    """A torch module that `factory`, written as package.module:function, returns."""

    kind = "torch"
    added = (*Interface.added, "ema")
    factory: str | None = None  # a .pt2 file in `weights` needs none
    weights: UserPath | None = None
    ema: bool | None = None  # prefer a checkpoint's averaged weights; None follows timm

    def load(self, dataset: str, device: torch.device, name: str = "classifier") -> Classifier:
        from advattack.models.classifier_loaders import load_torch

        return load_torch(self.factory, self.weights, self.ema, self, name)


@settings
class OnnxClassifier(ClassifierSource, Interface):
    """An ONNX file with one input."""

    kind = "onnx"
    path: UserPath

    def load(self, dataset: str, device: torch.device, name: str = "classifier") -> Classifier:
        from advattack.models.classifier_loaders import load_onnx

        return load_onnx(self.path, device, self, name)


@settings
class CallableClassifier(ClassifierSource, Interface):
    """`factory` is a function from NumPy images to scores, or takes no arguments and returns one."""

    kind = "callable"
    factory: str

    def load(self, dataset: str, device: torch.device, name: str = "classifier") -> Classifier:
        from advattack.models.classifier_loaders import load_callable

        return load_callable(self.factory, self, name)


@settings
class InMemoryClassifier(ClassifierSource, Interface):
    """A torch module or a NumPy function, passed from Python."""

    kind = "live"
    added = (*Interface.added, "weights", "ema")
    model: object
    weights: UserPath | None = None
    ema: bool | None = None  # prefer a checkpoint's averaged weights; None follows timm

    def load(self, dataset: str, device: torch.device, name: str = "classifier") -> Classifier:
        from advattack.models.classifier_loaders import load_in_memory

        return load_in_memory(self.model, self.weights, self.ema, self, name)
