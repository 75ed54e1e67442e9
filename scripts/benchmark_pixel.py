"""PGD on the 80 test faces, beside Foolbox and torchattacks, on one core. Prints a Markdown table.

Every library gets the same steps and step size, and a random start. Each time includes the verdict of the
unmodified model. A peer runs on all faces at once, then in our batch size, then on our prepared model too.
torchattacks pins an old `requests`, so it takes part only after: pip install --no-deps torchattacks
"""

import argparse
import importlib.util
import time
from collections.abc import Callable

import foolbox
import torch
from torch import Tensor, nn

from advattack.data.olivetti import Olivetti
from advattack.models.auto_training import get_faces_weights
from advattack.models.classifier_sources import TrainedClassifier
from advattack.pixel.attacks.base import AttackBatch, quantize_pixels
from advattack.pixel.attacks.pgd import Pgd
from advattack.pixel.grading import Grader
from advattack.pixel.surrogate import Surrogate

PGD = Pgd()
Peer = Callable[[nn.Module, Tensor, Tensor, int], Tensor]


def run_foolbox(model: nn.Module, images: Tensor, labels: Tensor, epsilon_255: int) -> Tensor:
    attack = foolbox.attacks.LinfPGD(steps=PGD.steps, rel_stepsize=PGD.step_size)
    wrapped = foolbox.PyTorchModel(model, (0, 1), device="cpu")
    return attack.run(wrapped, images, labels, epsilon=epsilon_255 / 255)


def run_torchattacks(model: nn.Module, images: Tensor, labels: Tensor, epsilon_255: int) -> Tensor:
    import torchattacks

    return torchattacks.PGD(model, epsilon_255 / 255, PGD.step_size * epsilon_255 / 255, PGD.steps)(
        images, labels
    )


def run_advattack(model: Surrogate, images: Tensor, labels: Tensor, epsilon_255: int) -> Tensor:
    full_mask, noise = torch.ones_like(images[:, 0], dtype=torch.bool), torch.rand_like(images) * 2 - 1
    indices = torch.arange(len(images))
    batch = AttackBatch.from_clean_images(
        indices, images, full_mask, torch.full_like(labels, epsilon_255), noise, labels, labels
    )
    return PGD.perturb(model, batch).images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1, help="the fastest counts")
    repeats = parser.parse_args().repeats
    torch.set_num_threads(1)
    faces = Olivetti().load("test")
    all_images, all_labels = torch.from_numpy(faces.pixels) / 255, torch.from_numpy(faces.labels)
    victim = TrainedClassifier(path=get_faces_weights(Olivetti())).load("olivetti", torch.device("cpu"))
    prepared = Surrogate(victim, all_images[:4])
    grader = Grader(victim, prepared.batch_size)
    peers: dict[str, Peer] = {"Foolbox": run_foolbox}
    if importlib.util.find_spec("torchattacks"):
        peers["torchattacks"] = run_torchattacks

    def is_adversarial(attacks: Tensor, labels: Tensor) -> Tensor:
        return grader.compute_probabilities(attacks).argmax(1) != labels

    def time_attack(
        attack: Callable[..., Tensor], model: object, batch: int, rows: Tensor, epsilon_255: int
    ) -> tuple:
        """Seconds, the success rate, and the success rate after rounding."""
        images, labels, times = all_images[rows], all_labels[rows], []
        for _ in range(repeats):
            torch.manual_seed(0)
            start = time.process_time()
            batches = zip(images.split(batch), labels.split(batch), strict=True)
            attacks = torch.cat([attack(model, x, y, epsilon_255) for x, y in batches])
            success = is_adversarial(attacks, labels)
            times.append(time.process_time() - start)
        return (
            min(times),
            success.float().mean(),
            is_adversarial(quantize_pixels(attacks), labels).float().mean(),
        )

    correct = ~is_adversarial(all_images, all_labels)
    torch.manual_seed(0)
    resistant = correct & ~is_adversarial(run_advattack(prepared, all_images, all_labels, 1), all_labels)
    print(f"PGD, {PGD.steps} steps, faces CNN, one core. At 1/255, only the faces that resist it.\n")
    print(
        "| Epsilon | Faces | Library | Success rate | After rounding | CPU seconds | Ratio "
        "| In our batches | And our model |"
    )
    print("| --- | ---: | --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    for epsilon_255, rows in ((1, resistant), (4, correct), (8, correct)):
        count = int(rows.sum())
        our_seconds, *fractions = time_attack(run_advattack, prepared, count, rows, epsilon_255)
        prefix = f"| {epsilon_255}/255 | {count} |"
        print(
            f"{prefix} advattack | {fractions[0]:.1%} | {fractions[1]:.1%} | {our_seconds:.2f} | | | |",
            flush=True,
        )
        for name, peer in peers.items():
            peer_seconds, *fractions = time_attack(peer, victim, count, rows, epsilon_255)
            helped = [
                time_attack(peer, model, prepared.batch_size, rows, epsilon_255)[0]
                for model in (victim, prepared.module)
            ]
            ratios = " | ".join(f"{seconds / our_seconds:.2f}x" for seconds in (peer_seconds, *helped))
            print(
                f"{prefix} {name} | {fractions[0]:.1%} | {fractions[1]:.1%} | {peer_seconds:.2f} | {ratios} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
