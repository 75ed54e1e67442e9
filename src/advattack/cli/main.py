"""The `advattack` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import gc
import logging
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from advattack.cli import commands
from advattack.errors import AdvattackError
from advattack.files import CONFIGS
from advattack.version import __version__

GC_THRESHOLD = 20_000  # allocations between two collections, ten times the default
EXAMPLES = """examples:
  advattack evaluate dataset=images dataset.path=photos classifier=hub classifier.name=resnet18.a1_in1k
  advattack run experiment=quick
  advattack run dataset=cifar10 fitness=f2
  advattack run search=ea,mils,random seeds=5
  advattack run classifier=onnx classifier.path=model.onnx search=guided
  advattack run dataset=olivetti
  advattack repair results/before --to repaired.pt
  advattack analyze results/runs/* --to tables
  advattack submit dataset=cifar10 cluster.partition=gpu
"""
EVALUATE_HELP = """It takes a natural run's model and data settings, and these (--cfg shows their values):
  groups=[pose,light,colour,camera,weather,digital,occlusion]  or  "groups={scale:[zoom,blur]}"
  "conditions={night:{exposure:[0.3,0.6],noise:[0.01,0.05]}}"
  "require={clean_accuracy:0.9,night:0.85,light:1.5}"  The exit status is 3 unless each is met
  max_strength  search.budget  samples  min_confidence  images

example:
  advattack evaluate dataset=images dataset.path=photos classifier=hub classifier.name=resnet18.a1_in1k,resnet50.a1_in1k
"""
COMPARE_HELP = """The exit status is 3 if the model is significantly worse, under a new search or on clean inputs.
  compare.search_tolerance  compare.clean_tolerance

examples:
  advattack compare results/before classifier.weights=new.pt
  advattack compare results/before classifier=onnx classifier.path=new.onnx --to comparison
  advattack compare evaluations/old evaluations/new
"""
REPAIR_HELP = """settings:
  repair.minutes  repair.epochs  repair.rounds  repair.control  repair.path  repair.unlabeled  repair.images
  repair.batch  repair.learning_rate  repair.share  repair.flip  repair.seed  device  workers
  groups=[light,weather]  groups=all  conditions=[night]  For an evaluation. By default its weakest groups

examples:
  advattack repair evaluations/mine --to repaired.pt
  advattack repair results/before --to repaired.pt repair.minutes=20
"""
TRAIN_HELP = """example:
  advattack train dataset=mnist model=victim
"""
SUBMIT_HELP = """It takes the settings of `run`, and these (--cfg shows their values):
  cluster.partition  cluster.account  cluster.gpus  cluster.cpus  cluster.memory  cluster.time
  cluster.runs_per_task  cluster.max_running  cluster.setup  cluster.options  cluster.python
  cluster=NAME reads them from DIR/cluster/NAME.yaml, with --config-dir DIR

examples:
  advattack submit dataset=cifar10 cluster.partition=gpu cluster.time=2:00:00
  advattack submit search=ea,mils "cluster.setup=module load cuda" --dry-run
  advattack submit evaluate dataset=cifar10 --wait
"""


def _expand_path(text: str) -> Path:
    return Path(text).expanduser()


def _add_overrides(parser: argparse.ArgumentParser, has_config_options: bool = True) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings; a=x,y sweeps")
    if has_config_options:
        parser.add_argument("-m", "--multirun", action="store_true", help="accepted; sweeps need no flag")
        parser.add_argument("-c", "--cfg", nargs="?", const="job", help="print the settings and stop")
        parser.add_argument("--resolve", action="store_true", help="accepted; --cfg always resolves")
        parser.add_argument(
            "-cd", "--config-dir", type=_expand_path, metavar="DIR", help="custom config groups"
        )


def _format_groups() -> str:
    lines = ["groups (--cfg shows every other setting):"]
    for group in ("dataset", "space", "search", "fitness", "classifier", "generator", "experiment"):
        options = sorted(path.stem for path in (CONFIGS / group).glob("*.yaml") if path.stem != "live")
        lines.append(f"  {group}: {', '.join(options)}")
    return "\n".join(lines)


def _build_parser() -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "advattack",
        description="Finds realistic inputs that a classifier gets wrong, and shows which are real failures.",
        epilog=EXAMPLES,
        formatter_class=formatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(
        name: str,
        handler: Callable[[argparse.Namespace], int | None],
        summary: str,
        epilog: str | None = None,
    ) -> argparse.ArgumentParser:
        command = subparsers.add_parser(
            name, help=summary, description=summary, epilog=epilog, formatter_class=formatter
        )
        command.set_defaults(handler=handler)
        return command

    _add_overrides(
        add_command(
            "evaluate",
            commands.evaluate_models,
            "Measure a model's robustness, or rank several",
            EVALUATE_HELP,
        )
    )
    _add_overrides(
        add_command(
            "run",
            commands.run_experiments,
            "Run an experiment, or resume it",
            f"{_format_groups()}\n\n{EXAMPLES}",
        )
    )

    audit = add_command(
        "audit", commands.audit_result, "Audit a run with other validators, or add human ratings=FILE"
    )
    audit.add_argument("directory", type=_expand_path, metavar="DIR")
    _add_overrides(audit, has_config_options=False)

    analyze = add_command(
        "analyze", commands.analyze_results, "Write tables, statistics, figures and report.html for results"
    )
    analyze.add_argument("directories", type=_expand_path, nargs="+", metavar="DIR")
    analyze.add_argument("--to", type=_expand_path, metavar="DIR", help="the output directory")

    export = add_command(
        "export", commands.export_failures, "Save the adversarial examples as files, with index.csv"
    )
    export.add_argument("directory", type=_expand_path, metavar="DIR")
    export.add_argument(
        "--to", type=_expand_path, metavar="DIR", required=True, help="a new or empty directory"
    )
    export.add_argument(
        "--all", action="store_true", help="every misclassified image, or every generated row"
    )
    export.add_argument("--partial", action="store_true", help="the finished work of an unfinished run")
    export.add_argument(
        "--split",
        type=float,
        metavar="FRACTION",
        help="write train/CLASS and val/CLASS, with this fraction of the source images in val",
    )
    _add_overrides(export, has_config_options=False)

    reproduce = add_command(
        "reproduce", commands.reproduce_failure, "Save one failure of a report as an image"
    )
    reproduce.add_argument("directory", type=_expand_path, metavar="DIR")
    reproduce.add_argument(
        "--image", required=True, metavar="NAME", help="its source, as the report shows it"
    )
    reproduce.add_argument("--to", type=_expand_path, metavar="FILE", required=True, help="a PNG file")
    reproduce.add_argument(
        "overrides", nargs="*", metavar="NAME=MAGNITUDE", help="a natural run's perturbations"
    )

    compare = add_command(
        "compare", commands.compare_models, "Test a new model against a run's model", COMPARE_HELP
    )
    repair = add_command(
        "repair",
        commands.repair_model,
        "Fine-tune the model of a run or an evaluation, and compare it with a control",
        REPAIR_HELP,
    )
    compare.add_argument("--to", type=_expand_path, metavar="DIR", help="for the report and the new search")
    repair.add_argument(
        "--to", type=_expand_path, metavar="FILE", required=True, help="a new file for the weights"
    )
    for command in (compare, repair):
        command.add_argument("directory", type=_expand_path, metavar="DIR")
        command.add_argument(
            "-cd", "--config-dir", type=_expand_path, metavar="DIR", help="if the run used one"
        )
        _add_overrides(command, has_config_options=False)

    submit = add_command(
        "submit",
        commands.submit_jobs,
        "Run the missing work of an experiment or sweep as a SLURM array",
        SUBMIT_HELP,
    )
    _add_overrides(submit)
    mode = submit.add_mutually_exclusive_group()
    mode.add_argument("--dry-run", action="store_true", help="print the sbatch scripts and stop")
    mode.add_argument(
        "--wait", action="store_true", help="return when the report is written; fail if it is not"
    )

    status = add_command(
        "status", commands.print_status, "Show which work units are done, running or failed, and why"
    )
    status.add_argument(
        "directories",
        type=_expand_path,
        nargs="+",
        metavar="DIR",
        help="an output directory, or a parent of several",
    )

    # Without help text it is not listed: only the scripts of `submit` call it.
    task = subparsers.add_parser(
        "task", description="One task of an array. It reads its settings from stdin."
    )
    task.add_argument("units", type=int, nargs="+", metavar="NUMBER", help="its work units")
    task.set_defaults(handler=commands.run_cluster_task)

    _add_overrides(
        add_command("train", commands.train_models, "Train a generator or classifier, or resume", TRAIN_HELP)
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line on `argv` (default: `sys.argv[1:]`), and return the exit status."""
    parser = _build_parser()
    arguments, unparsed = parser.parse_known_args(argv)
    if "overrides" in arguments:  # settings may appear on both sides of a flag, and right after --cfg
        if "=" in (getattr(arguments, "cfg", None) or ""):
            arguments.overrides.append(arguments.cfg)
        arguments.overrides += [argument for argument in unparsed if not argument.startswith("-")]
        unparsed = [argument for argument in unparsed if argument.startswith("-")]
    if unparsed:
        parser.error(f"unrecognized arguments: {' '.join(unparsed)}. Settings are written key=value")
    logger = logging.getLogger("advattack")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return int(arguments.handler(arguments) or 0)
    except (AdvattackError, OSError) as error:
        print(f"advattack: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("advattack: stopped. Repeat the command to resume.", file=sys.stderr)
        return commands.INTERRUPTED


def run_process() -> int:
    """Run `main` as a process's only work, and return the exit status.

    Imports create millions of long-lived objects, which each full garbage collection traverses again.
    """
    gc.set_threshold(GC_THRESHOLD)
    return main()
