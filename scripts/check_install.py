"""Installs advattack outside the checkout on each Python version named, from a wheel built through the sdist
and from a git URL, and runs each family's quick run and `analyze` from an empty directory.

On this interpreter's own version, the new environment borrows its dependencies, which saves installing torch.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
CURRENT_VERSION = sysconfig.get_python_version()
QUICK_RUNS = {
    "latent": ["dataset=cifar10", "fitness=f2"],
    "pixel": ["dataset=mnist", "search=pgd"],
    "tabular": ["dataset=table"],
}


def run_command(*arguments: object, cwd: Path) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(list(map(str, arguments)), cwd=cwd, env=environment, check=True)


def check_version(version: str, requirements: list[str], root: Path) -> None:
    python, packages = root / "env/bin/python", root / f"env/lib/python{version}/site-packages"
    run_command(PROJECT / "scripts/make_venv.sh", version, root / "env", cwd=root.parent)
    if version == CURRENT_VERSION:
        (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    for number, requirement in enumerate(requirements):
        (empty := root / f"empty{number}").mkdir()
        install = (python, "-m", "pip", "install", "--quiet")
        run_command(*install, "--no-deps", "--ignore-installed", requirement, cwd=empty)
        run_command(*install, "advattack", cwd=empty)  # which is there now, so this adds its dependencies
        run_command(
            python,
            "-c",
            f"import advattack; assert advattack.__file__.startswith({str(packages)!r})",
            cwd=empty,
        )
        for family, arguments in QUICK_RUNS.items():
            run_command(
                python,
                "-m",
                "advattack",
                "run",
                *arguments,
                "experiment=quick",
                f"output={family}",
                cwd=empty,
            )
        run_command(python.with_name("advattack"), "analyze", *QUICK_RUNS, "--to", "all", cwd=empty)
        run_command(python, "-m", "pip", "uninstall", "--quiet", "--yes", "advattack", cwd=empty)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        run_command(sys.executable, "-m", "build", "--outdir", scratch, PROJECT, cwd=scratch)
        for version in sys.argv[1:] or [CURRENT_VERSION]:
            check_version(
                version, [str(next(scratch.glob("*.whl"))), f"git+{PROJECT.as_uri()}"], scratch / version
            )
