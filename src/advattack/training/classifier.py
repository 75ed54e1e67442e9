"""Trains a classifier: Nesterov SGD with a warm-up and a linear decay."""

from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advattack.data.images import ImageSet
from advattack.settings import Count, NonNegative, Positive, Probability, settings
from advattack.training.augment import Augment
from advattack.training.blobs import destroy_shapes
from advattack.training.loop import Trainer, set_learning_rate

WARM_UP_FRACTION = 0.15


@settings
class ClassifierTrainingConfig:
    """The `model.*` settings of a classifier. `arguments` are the architecture's keyword arguments."""

    kind: ClassVar[str] = "classifier"

    architecture: Literal["mlp", "vgg", "all_convolutional", "resnet"]
    arguments: dict[str, object]
    epochs: Count
    batch: Count = 128
    learning_rate: Positive = 0.1
    weight_decay: NonNegative = 5e-4
    smoothing: Probability = 0.0
    augment: Augment = Augment()
    blobs: Probability = 0.0  # the fraction of each batch that passes through `destroy_shapes`


class ClassifierTrainer(Trainer):
    """Minimizes the cross-entropy on shuffled, augmented batches."""

    def __init__(
        self,
        config: ClassifierTrainingConfig,
        network: nn.Module,
        images: ImageSet,
        device: torch.device,
    ) -> None:
        super().__init__(device)
        self.config, self.network = config, self.move_to_device(network)
        self.pixels = torch.from_numpy(images.pixels).to(device)
        self.labels = torch.from_numpy(images.labels).to(device)
        self.batch_indices = torch.zeros(min(config.batch, len(images)), dtype=torch.int64, device=device)
        self.steps_per_epoch = len(images) // len(self.batch_indices)
        self.steps = config.epochs * self.steps_per_epoch
        self.epoch, self.order = -1, self.batch_indices
        self.seed = torch.initial_seed()
        self.optimizer = torch.optim.SGD(
            self.network.parameters(),
            torch.tensor(0.0, device=device),
            momentum=0.9,
            nesterov=True,
            weight_decay=config.weight_decay,
            fused=self.on_gpu,
        )
        self.forward = self.compile_on_gpu(self.network)
        self.components = {"network": self.network, "optimiser": self.optimizer}

    def prepare_step(self, step: int) -> None:
        epoch, batch = divmod(step, self.steps_per_epoch)
        if epoch != self.epoch:
            shuffler = torch.Generator().manual_seed(self.seed * 100_003 + epoch)
            self.epoch = epoch
            self.order = torch.randperm(len(self.labels), generator=shuffler).to(self.device)
        self.batch_indices.copy_(self.order[batch * len(self.batch_indices) :][: len(self.batch_indices)])
        progress = (step + 0.5) / self.steps
        fraction = min(progress / WARM_UP_FRACTION, (1 - progress) / (1 - WARM_UP_FRACTION))
        set_learning_rate(self.optimizer, self.config.learning_rate * fraction)

    def step(self) -> Tensor:
        images = self.pixels[self.batch_indices] / 127.5 - 1
        uniform_weights = torch.zeros(len(images), device=self.device)
        if blob_count := round(self.config.blobs * len(images)):
            images[:blob_count], uniform_weights[:blob_count] = destroy_shapes(images[:blob_count])
        logits = self.forward(self.config.augment(images)).float()
        label_losses = F.cross_entropy(
            logits, self.labels[self.batch_indices], reduction="none", label_smoothing=self.config.smoothing
        )
        loss = label_losses.lerp(-logits.log_softmax(1).mean(1), uniform_weights).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def finalize_network(self) -> nn.Module:
        return self.network.eval()
