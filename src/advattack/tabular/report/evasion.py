"""The report on `search=evade`: success rate by number of changes, modified columns, transfer and examples."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure as MatplotlibFigure

from advattack.reporting.document import Element, Figure, Section, Table, format_percent
from advattack.reporting.statistics import compute_half_width
from advattack.storage import EVALUATIONS
from advattack.tabular.report.runs import MODELS, Run, format_mean_interval

_METHODS = {"evade": "Evade", "random": "Control: random search"}
_EXAMPLES = 12
_COLUMNS = 20


def format_finding(run: Run) -> str:
    control = run.get_figures("random", "evaded")
    return (
        f"At most {run.store.config['search']['max_changes']} changes, within the table's rules, evade every "
        f"model on {np.mean(run.get_figures('evade', 'evaded')):.1%} of the rows that all classify correctly"
        + (f"; random search reaches {np.mean(control):.1%}." if control else ".")
    )


def build_sections(run: Run) -> list[Section]:
    sections = [
        Section(
            run.qualify_title("Accuracy and transfer"),
            [_build_accuracy_table(run), *_build_transfer_table(run)],
        )
    ]
    if run.get_figures("evade"):
        sections.insert(0, Section(run.qualify_title("Evasion"), _build_success_rates(run)))
    if run.get_figures("columns"):
        sections.insert(1, Section(run.qualify_title("Modified columns"), _build_column_table(run)))
        sections.append(Section(run.qualify_title("Rows before and after"), [_build_example_table(run)]))
    return sections


def _build_success_rates(run: Run) -> list[Element]:
    methods = {name: title for name, title in _METHODS.items() if run.get_figures(name)}
    curves = {name: pd.DataFrame(run.get_figures(name, "evaded_by_changes")) for name in methods}
    lines = [
        {
            "Search": title,
            "Rows per seed": f"{np.mean(run.get_figures(name, 'rows')):,.0f}",
            **{f"Evaded, k = {k}": format_mean_interval(fractions) for k, fractions in curves[name].items()},
            "Queries per row": format_mean_interval(run.get_figures(name, "queries_per_row"), ",.0f"),
            "Invalid rows": format_percent(float(np.mean(run.get_figures(name, "invalid")))),
        }
        for name, title in methods.items()
    ]

    def draw_curves(figure: MatplotlibFigure) -> None:
        axes = figure.subplots()
        for name, title in methods.items():
            limits, fractions = curves[name].columns.astype(int), 100 * curves[name]
            axes.errorbar(
                limits,
                fractions.mean(),
                np.nan_to_num(compute_half_width(fractions)),
                marker="o",
                label=title,
            )
        axes.set(xlabel="Changes, at most (k)", ylabel="Attack success rate (%)", ylim=(0, 102))
        axes.locator_params(axis="x", integer=True)
        axes.legend(loc="lower right")

    note = (
        f"{run.interval_note} Both searches have {run.store.config['search']['budget']:,} queries per row and the "
        "same rules and values. The rates below the largest k count the successes that needed no more "
        "changes, so they are lower bounds."
    )
    return [
        Table(run.qualify_name("evasion"), run.qualify_title("Evasion against k"), pd.DataFrame(lines), note),
        Figure(
            run.qualify_name("evasion_by_k"),
            run.qualify_title("Evasion against k"),
            draw_curves,
            run.interval_note,
        ),
    ]


def _build_column_table(run: Run) -> list[Element]:
    fractions = pd.DataFrame(run.get_figures("columns"))
    order = fractions.mean().sort_values(ascending=False, kind="stable").index[:_COLUMNS]
    lines = [{"Column": name, "Changed in": format_mean_interval(fractions[name])} for name in order]
    note = f"{run.interval_note} The fraction of successes that change each mutable column."
    return [
        Table(
            run.qualify_name("changed_columns"),
            run.qualify_title("Columns changed"),
            pd.DataFrame(lines),
            note,
        )
    ]


def _build_accuracy_table(run: Run) -> Table:
    lines = [
        {
            "Model": title,
            "Clean": format_mean_interval(run.get_figures("clean_accuracy", model)),
            "Attacked": format_mean_interval(run.get_figures("attacked_accuracy", model)),
        }
        for model, title in run.models.items()
    ]
    note = f"{run.interval_note} In the attacked test set, each success replaces its original row."
    return Table(run.qualify_name("accuracy"), run.qualify_title("Accuracy"), pd.DataFrame(lines), note)


def _build_transfer_table(run: Run) -> list[Element]:
    if not run.get_figures("transfer"):
        return []
    fractions = pd.DataFrame(run.get_figures("transfer", "models")).rename(columns=MODELS)
    every = {"All at once": run.get_figures("transfer", "every_model")} if fractions.shape[1] > 1 else {}
    lines = [
        {"Retrained model": name, "Still evaded": format_mean_interval(values)}
        for name, values in [*fractions.items(), *every.items()]
    ]
    note = (
        f"{run.interval_note} Of the successes whose original row the retrained model classifies correctly. "
        "It was fitted with another seed to other rows, and was never queried."
    )
    return [
        Table(
            run.qualify_name("transfer"),
            run.qualify_title("Transfer to retrained models"),
            pd.DataFrame(lines),
            note,
        )
    ]


def _build_example_table(run: Run) -> Table:
    """Return an unnamed table, so that real cells appear in report.html and in no other file."""
    shard = next(
        path for path in run.store.list_shards("changes") if len(run.store.read_shard(path, ["row"]))
    )
    modifications = run.store.read_shard(shard).to_pandas()
    scored = (
        run.store.read_shard(run.store.path / EVALUATIONS / shard.name).to_pandas().set_index(["set", "row"])
    )
    probabilities = scored[[f"p_{model}" for model in run.models]].sort_index()
    lines = []
    for row in modifications["row"].unique()[:_EXAMPLES]:
        before, after = (
            " / ".join(f"{p:.2f}" for p in probabilities.loc[name, row]) for name in ("test", "evade")
        )
        first = {"Row": str(row), "Probabilities": f"{before} to {after}"}
        for cell in modifications[modifications["row"] == row].itertuples():
            cells = {
                "Column": cell.column,
                "Before": _shorten_number(cell.before),
                "After": _shorten_number(cell.after),
            }
            lines.append(
                {"Row": first.pop("Row", ""), **cells, "Probabilities": first.pop("Probabilities", "")}
            )
    note = (
        f"The first successes of seed {modifications['seed'].iloc[0]}, with rows numbered from 0. "
        f"Probabilities are of the {'positive' if run.is_binary else 'true'} class, "
        f"from {' / '.join(run.models.values())}. "
        "`advattack export` saves all rows in full."
    )
    return Table(None, "Changed cells", pd.DataFrame(lines), note)


def _shorten_number(cell: str) -> str:
    long_decimal = len(cell) > 10 and "." in cell and cell.removeprefix("-").replace(".", "", 1).isdecimal()
    return f"{float(cell):.6g}" if long_decimal else cell
