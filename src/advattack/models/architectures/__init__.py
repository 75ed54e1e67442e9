"""The networks that `advattack train` builds. Classifiers take, and generators make, pixels in -1..1."""

from collections.abc import Callable

from torch import nn

from advattack.models.architectures.biggan import BigGanGenerator
from advattack.models.architectures.classifiers import build_all_convolutional, build_mlp, build_vgg
from advattack.models.architectures.dcgan import DcganGenerator
from advattack.models.architectures.resnet import ResNet

# Each takes `shape` (channels, height, width), `classes`, and its own keyword arguments.
ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {
    "mlp": build_mlp,
    "vgg": build_vgg,
    "all_convolutional": build_all_convolutional,
    "resnet": ResNet,
    "dcgan": DcganGenerator,
    "biggan": BigGanGenerator,
}
