"""The shared training loop: progress, checkpoints, resuming and CUDA graphs."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from tqdm import tqdm

from advattack.errors import AdvattackError, wrap_errors
from advattack.files import write_atomically
from advattack.settings import flatten

CHECKPOINT_SECONDS = 60
STEPS_BEFORE_CAPTURE = 3


class Trainer(ABC):
    """One model's training. `step` reads only tensors and never syncs, so that a CUDA graph can replay it."""

    steps: int
    components: dict[str, nn.Module | torch.optim.Optimizer]  # saved in checkpoints under these keys

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_gpu = device.type == "cuda"

    @abstractmethod
    def prepare_step(self, step: int) -> None:
        """Update, in place, the tensors that depend on `step`, such as learning rates."""

    @abstractmethod
    def step(self) -> Tensor:
        """Take one optimizer step, and return a scalar loss for the progress bar."""

    @abstractmethod
    def finalize_network(self) -> nn.Module:
        """Return the trained network in evaluation mode."""

    def move_to_device(self, network: nn.Module) -> nn.Module:
        """Move `network` to the device, channels last, and return it."""
        return network.to(self.device).to(memory_format=torch.channels_last)

    def compile_on_gpu[Function: Callable[..., object]](self, forward: Function) -> Function:
        """Return `forward`, compiled and under bfloat16 autocast if the device is a GPU."""
        if not self.on_gpu:
            return forward
        autocast = torch.autocast("cuda", torch.bfloat16, cache_enabled=False)
        compiled = torch.compile(forward, dynamic=False)
        return cast(Function, autocast(lambda *inputs: compiled(*inputs)))


def run_training(trainer: Trainer, checkpoint: Path, config: dict[str, object], title: str) -> nn.Module:
    """Train up to `trainer.steps`, and return the final network.

    Args:
        trainer: The model, its data and its optimizers.
        checkpoint: The file to resume from, if it exists, and to save to.
        config: The settings that a resumed checkpoint must have been made with.
        title: The label of the progress bar.

    Raises:
        AdvattackError: The loss is not finite, or `checkpoint` is unreadable or has another `config`.
    """
    first_step = _restore_checkpoint(trainer, checkpoint, config) if checkpoint.exists() else 0
    take_step, last_save_time = trainer.step, time.monotonic()
    with (
        _use_side_stream(trainer.device) if trainer.on_gpu else nullcontext(),
        tqdm(desc=title, initial=first_step, total=trainer.steps, unit="step", mininterval=2) as bar,
        torch.backends.cudnn.flags(enabled=True, benchmark=True),
    ):
        for step in range(first_step, trainer.steps):
            trainer.prepare_step(step)
            if trainer.on_gpu and step == first_step + STEPS_BEFORE_CAPTURE:
                take_step = _capture_step(trainer.step)
            loss = take_step()
            bar.update()
            if step % 100 == 0:
                if not loss.isfinite():
                    raise AdvattackError(f"Training diverged at step {step}. Lower model.learning_rate.")
                bar.set_postfix(loss=float(loss), refresh=False)
            if time.monotonic() - last_save_time > CHECKPOINT_SECONDS or step + 1 == trainer.steps:
                _save_checkpoint(trainer, checkpoint, config, step + 1)
                last_save_time = time.monotonic()
    return trainer.finalize_network()


@contextmanager
def _use_side_stream(device: torch.device) -> Iterator[None]:
    """A CUDA graph cannot be captured on the default stream."""
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        yield
    torch.cuda.synchronize(device)


def _capture_step(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Capture `step` as a CUDA graph, and return a function that replays it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        loss = step()

    def replay() -> Tensor:
        graph.replay()
        return loss

    return replay


def _save_checkpoint(trainer: Trainer, checkpoint: Path, config: dict[str, object], step: int) -> None:
    state = {
        "config": flatten(config),
        "step": step,
        "parts": {name: component.state_dict() for name, component in trainer.components.items()},
        "random": torch.get_rng_state(),
        "cuda_random": torch.cuda.get_rng_state(trainer.device) if trainer.on_gpu else None,
    }
    with write_atomically(checkpoint) as temporary, temporary.open("wb") as file:
        torch.save(state, file)


def _restore_checkpoint(trainer: Trainer, checkpoint: Path, config: dict[str, object]) -> int:
    """Restore the components and the random state, and return the number of completed steps."""
    with wrap_errors(f"Cannot read {checkpoint}", "Delete it to train from the start."):
        state = torch.load(checkpoint, map_location=trainer.device, weights_only=True)
    if changed := [key for key, value in flatten(config).items() if state["config"].get(key) != value]:
        raise AdvattackError(
            f"{checkpoint} was made with another {', '.join(changed)}. Choose another output, or delete it."
        )
    for name, component in trainer.components.items():
        component.load_state_dict(state["parts"][name])
    torch.set_rng_state(state["random"].cpu())
    if trainer.on_gpu:
        torch.cuda.set_rng_state(state["cuda_random"].cpu(), trainer.device)
    return int(state["step"])


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"].fill_(rate)
