"""A small network that the guided search trains online to predict the measures of a latent."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adam import adam

HIDDEN_SIZE = 160  # an update then costs about as much as making ten small images
BATCH_SIZE = 128
# A high learning rate and a low beta2, because the targets drift during the search.
ADAM: dict[str, Any] = {"lr": 8e-3, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0}
HUBER_BETA = 0.3  # the loss is linear above this error, so that outliers do not dominate the fit
MAX_STEP_SIZE = 0.35  # roughly the distance over which the surrogate's gradient is reliable


class _Layer(nn.Linear):
    def reset_parameters(self) -> None:
        """Do nothing: `Surrogate` initializes the weights without consuming torch's global random state."""


class Surrogate:
    """An MLP from a latent to several regression targets.

    With `binary_scale`, only the sign of the first target is known. That output, times the scale, is its log odds.
    """

    def __init__(
        self, inputs: int, outputs: int, rng: np.random.Generator, binary_scale: float | None
    ) -> None:
        self.rng, self.binary_scale = rng, binary_scale
        sizes = pairwise([inputs, HIDDEN_SIZE, HIDDEN_SIZE, outputs])
        first, second, last = (_Layer(*size) for size in sizes)
        self.network = nn.Sequential(first, nn.SiLU(), second, nn.SiLU(), last)
        self.weights = list(self.network.parameters())
        for layer, gain in ((first, 1), (second, 1), (last, 0)):  # it starts by predicting zeros
            for weight in layer.parameters():
                weight.data[:] = torch.from_numpy(gain * rng.normal(0, layer.in_features**-0.5, weight.shape))
        self.means, self.squares = ([torch.zeros_like(weight) for weight in self.weights] for _ in range(2))
        self.steps = [torch.zeros(()) for _ in self.weights]

    def __call__(self, latents: Tensor) -> Tensor:
        return self.network(latents)

    def fit(self, latents: np.ndarray, targets: np.ndarray, updates: int) -> None:
        """Take `updates` Adam steps on random batches. NaN targets are ignored."""
        for rows in self.rng.integers(len(latents), size=(updates, BATCH_SIZE)):
            loss = self._compute_loss(self(torch.from_numpy(latents[rows])), torch.from_numpy(targets[rows]))
            gradients = list(torch.autograd.grad(loss, self.weights))
            with torch.no_grad():  # the class Adam would spend over a second importing torch's compiler
                adam(
                    [*self.weights],
                    gradients,
                    self.means,
                    self.squares,
                    [],
                    self.steps,
                    fused=True,
                    amsgrad=False,
                    maximize=False,
                    **ADAM,
                )

    def ascend_gradient(
        self, latents: np.ndarray, objective: Callable[[Tensor], Tensor], steps: int
    ) -> np.ndarray:
        """Take `steps` Newton steps that move each latent toward a zero of `objective` of its outputs."""
        z = torch.from_numpy(latents)
        for _ in range(steps):
            value = objective(self(z.requires_grad_()))
            (gradient,) = torch.autograd.grad(value.sum(), z)
            gradient_norm = gradient.norm(dim=1, keepdim=True) + 1e-9
            z = z.detach() + gradient / gradient_norm * (-value.detach()[:, None] / gradient_norm).clamp(
                max=MAX_STEP_SIZE
            )
        return z.numpy()

    def get_state(self) -> np.ndarray:
        return nn.utils.parameters_to_vector(self._list_tensors()).detach().numpy()

    def set_state(self, state: np.ndarray) -> None:
        tensors = self._list_tensors()
        for tensor, saved in zip(
            tensors, torch.tensor(state).split([t.numel() for t in tensors]), strict=True
        ):
            tensor.data.copy_(saved.view_as(tensor))

    def _list_tensors(self) -> list[Tensor]:
        return [*self.weights, *self.means, *self.squares, *self.steps]

    def _compute_loss(self, predicted: Tensor, targets: Tensor) -> Tensor:
        known = ~targets.isnan()
        errors = F.smooth_l1_loss(predicted, targets.nan_to_num(), reduction="none", beta=HUBER_BETA)
        if self.binary_scale:
            sign_errors = F.softplus(
                -self.binary_scale * predicted[:, :1] * targets[:, :1].nan_to_num().sign()
            )
            errors = torch.cat([sign_errors, errors[:, 1:]], 1)
        return (errors * known).sum()
