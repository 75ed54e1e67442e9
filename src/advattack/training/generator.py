"""Trains a class-conditional generator: a hinge GAN, optionally with two terms from a frozen teacher.

`drifting` matches the real images' distribution in the teacher's features, which gives shapes and variety
long before a discriminator does. `agreement` is the teacher's cross-entropy. Each term's gradient is scaled
to unit norm at the image, so the weights are relative to the discriminator's gradient.
"""

import copy
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advattack.data.images import ImageSet
from advattack.models.architectures.resnet import ResNet
from advattack.settings import Count, NonNegative, Positive, settings
from advattack.training.augment import Augment
from advattack.training.discriminator import Discriminator
from advattack.training.drifting import compute_drifting_loss, extract_feature_sets
from advattack.training.loop import Trainer, set_learning_rate

MAX_CLASSES_PER_STEP = 10
AVERAGING_WINDOW_FRACTION = 0.04  # the weight average spans about this fraction of the steps taken


@settings
class GeneratorTrainingConfig:
    """The `model.*` settings of a generator. `arguments` are the architecture's keyword arguments."""

    kind: ClassVar[str] = "generator"

    architecture: Literal["dcgan", "biggan"]
    arguments: dict[str, Any]
    discriminator: tuple[Count, ...]  # widths
    steps: Count
    per_class: Count = 32  # generated images of each class in a step
    learning_rate: Positive = 4e-4
    drifting: tuple[NonNegative, NonNegative] = (0.0, 0.0)  # at the first step, and from halfway on
    agreement: NonNegative = 0.0
    flip: bool = False  # mirrored real images count as real
    augment: Augment = Augment()  # applied to all that the discriminator sees
    truncation: Positive = 1.0
    emphasis: NonNegative = 0.0  # see `emphasize_classes`

    @property
    def needs_teacher(self) -> bool:
        return any(self.drifting) or self.agreement > 0


class GeneratorTrainer(Trainer):
    """Alternates discriminator and generator updates, and keeps a moving average of the generator's weights."""

    def __init__(
        self,
        config: GeneratorTrainingConfig,
        network: nn.Module,
        images: ImageSet,
        device: torch.device,
        teacher: ResNet | None,
    ) -> None:
        super().__init__(device)
        self.config, self.steps = config, config.steps
        self.class_count = len(images.class_names)
        self.group_count = min(self.class_count, MAX_CLASSES_PER_STEP)
        labels, order = torch.from_numpy(images.labels).sort(stable=True)
        self.pixels = torch.from_numpy(images.pixels)[order].to(device)
        self.class_sizes = labels.bincount(minlength=self.class_count).to(device)
        self.class_starts = self.class_sizes.cumsum(0) - self.class_sizes

        self.generator = self.move_to_device(network)
        self.average = copy.deepcopy(self.generator).requires_grad_(False)
        self.discriminator = Discriminator(
            images.pixels.shape[1], self.class_count, config.discriminator, config.per_class
        )
        self.move_to_device(self.discriminator)
        self.teacher = teacher
        if teacher is not None:
            self.move_to_device(teacher)
        self.optimizers = [
            torch.optim.Adam(
                module.parameters(),
                torch.tensor(0.0, device=device),
                betas=(0.0, 0.99),
                fused=self.on_gpu,
                capturable=self.on_gpu,
            )
            for module in (self.generator, self.discriminator)
        ]
        self.drifting_weight, self.averaging_rate = torch.zeros(2, device=device)
        self.generate, self.discriminate = (
            self.compile_on_gpu(self.generator),
            self.compile_on_gpu(self.discriminator),
        )
        self.run_teacher = self.compile_on_gpu(self._run_teacher)
        self.compute_drift = torch.compile(self._compute_drift, dynamic=False, disable=not self.on_gpu)
        self.components = {
            "generator": self.generator,
            "average": self.average,
            "discriminator": self.discriminator,
            "generator_optimiser": self.optimizers[0],
            "discriminator_optimiser": self.optimizers[1],
        }

    def prepare_step(self, step: int) -> None:
        progress = step / self.steps
        for optimizer in self.optimizers:
            set_learning_rate(optimizer, self.config.learning_rate * min(1, 0.1 + 2 * (1 - progress)))
        early, late = self.config.drifting
        self.drifting_weight.fill_(late + (early - late) * max(0, 1 - 2 * progress) ** 2)
        self.averaging_rate.fill_(1 / (1 + AVERAGING_WINDOW_FRACTION * step))

    def step(self) -> Tensor:
        z, labels = self._sample_latents()
        indices = self.class_starts[labels] + (torch.rand_like(z[:, 0]) * self.class_sizes[labels]).long()
        real = Augment(flip=self.config.flip)(self.pixels[indices] / 127.5 - 1)
        generated = self.generate(z, labels).float()
        fake = generated.detach().requires_grad_()
        loss = self._update_discriminator(real, fake.detach(), labels)

        self.discriminator.requires_grad_(False)
        image_gradient = _compute_unit_gradient(
            -self.discriminate(self.config.augment(fake), labels).mean(), fake
        )
        self.discriminator.requires_grad_(True)
        if any(self.config.drifting):
            drift = self.compute_drift(self.run_teacher(fake)[0], self.run_teacher(real)[0])
            image_gradient += self.drifting_weight * _compute_unit_gradient(drift, fake)
        if self.config.agreement:
            # Shifted and mirrored, so that a pattern that only misleads the teacher gains nothing.
            logits = self.run_teacher(Augment(shift=2, flip=self.config.flip)(fake))[1]
            image_gradient += self.config.agreement * _compute_unit_gradient(
                F.cross_entropy(logits.float(), labels), fake
            )
        self.optimizers[0].zero_grad()
        generated.backward(image_gradient)
        self.optimizers[0].step()
        with torch.no_grad():
            for averaged, current in zip(self.average.parameters(), self.generator.parameters(), strict=True):
                averaged.lerp_(current, self.averaging_rate)
        return loss

    @torch.no_grad()
    def finalize_network(self) -> nn.Module:
        """Return the averaged generator, with batch-norm statistics re-estimated for its weights."""
        for module in self.average.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.reset_running_stats()
                module.momentum = None
        for _ in range(min(100, self.steps)):
            self.average(*self._sample_latents())
        emphasize_classes(self.average, self.config.emphasis)
        return self.average.eval()

    def _sample_latents(self) -> tuple[Tensor, Tensor]:
        classes = torch.rand(self.class_count, device=self.device).topk(self.group_count).indices
        labels = classes[:, None].expand(-1, self.config.per_class).flatten()
        return torch.randn(len(labels), self.config.arguments["latent_dim"], device=self.device), labels

    def _update_discriminator(self, real: Tensor, fake: Tensor, labels: Tensor) -> Tensor:
        self.discriminator.refine_norms()
        real_scores, fake_scores = self.discriminate(
            self.config.augment(torch.cat([real, fake])), labels.repeat(2)
        ).chunk(2)
        loss = (1 - real_scores).relu().mean() + (1 + fake_scores).relu().mean()
        self.optimizers[1].zero_grad()
        loss.backward()
        self.optimizers[1].step()
        return loss.detach()

    def _run_teacher(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        assert self.teacher is not None
        stages = self.teacher.compute_stages(images)
        return extract_feature_sets(images, stages), self.teacher.apply_head(stages[-1])

    def _compute_drift(self, fake: list[Tensor], real: list[Tensor]) -> Tensor:
        return torch.stack(
            [compute_drifting_loss(*pair, self.group_count) for pair in zip(fake, real, strict=True)]
        ).sum()


@torch.no_grad()
def emphasize_classes(network: nn.Module, emphasis: float) -> None:
    """Scale each class embedding's offset from the mean by 1 + `emphasis`, so that fewer samples are ambiguous."""
    for module in network.modules():
        if isinstance(module, nn.Embedding):
            module.weight += emphasis * (module.weight - module.weight.mean(0))


def _compute_unit_gradient(loss: Tensor, images: Tensor) -> Tensor:
    (gradient,) = torch.autograd.grad(loss, images)
    return gradient / (gradient.norm() + 1e-12)
