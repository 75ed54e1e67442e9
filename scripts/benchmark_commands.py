"""Times every command as a user types it, on a job and on one ten times its size, with warm caches."""

import shlex
import tempfile

from process_cost import measure_process

# Each command, and what stands for {n} at the two sizes. Later ones read the directories of earlier ones.
COMMANDS = {
    "run experiment=quick seeds={n} output=latent{size}": (2, 20),
    "run experiment=quick search=guided seeds={n} output=guided{size}": (1, 10),
    "run experiment=quick dataset=cifar10 seeds={n} output=cifar{size}": (1, 10),
    "run experiment=quick dataset=olivetti seeds={n} output=faces{size}": (3, 30),
    "run experiment=quick dataset=mnist search=pgd images={n} output=pgd{size}": (200, 2000),
    "run dataset=baf search=evade seeds=1 dataset.per_class={n} output=evade{size}": (1000, 10_000),
    "run dataset=baf search=ctgan_smote seeds=1 dataset.per_class={n} output=ctgan{size}": (1000, 10_000),
    "audit latent{size} judges.judge2=shipped judges.judge2.role=guide": None,
    "analyze latent{size}": None,
    "analyze faces{size}": None,
    "analyze evade{size}": None,
    "export latent{size} --to distinct{size}": None,
    "export latent{size} --all --to all{size}": None,
    "status latent{size}": None,
    "submit search=ea,mils,random seeds={n} --dry-run": (30, 300),
    "train dataset=mnist model=victim model.epochs={n} output=models{size}": (1, 10),
}


def main() -> None:
    print("| `advattack` | N | Seconds | GB | Seconds at 10x | GB at 10x |\n| --- |" + " ---: |" * 5)
    with tempfile.TemporaryDirectory() as directory:

        def measure_command(command: str, n: object, size: object) -> str:
            return measure_process(
                "-m", "advattack", *shlex.split(command.format(n=n, size=size)), cwd=directory
            )

        for command, sizes in COMMANDS.items():
            small, large = sizes or ("", "")
            if command.startswith("run experiment=quick"):  # prepares the models for this CPU
                measure_command(command, small, "_first")
            displayed = command.format(n="N", size="")
            costs = [measure_command(command, small, 1), measure_command(command, large, 10)]
            print(f"| `{displayed}` | {small} | {' | '.join(costs)} |", flush=True)


if __name__ == "__main__":
    main()
