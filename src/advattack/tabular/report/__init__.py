"""The report on tabular runs."""

from collections import Counter

import pandas as pd

from advattack.reporting.document import Element, Report, Section, Table, format_percent
from advattack.storage import ResultStore
from advattack.tabular.report import evasion, synthesis
from advattack.tabular.report.runs import Run, load_runs

_SEARCHES = {"ctgan_smote": synthesis, "evade": evasion}


def build_report(stores: list[ResultStore]) -> Report:
    """Return one report on the runs in `stores`."""
    runs = load_runs(stores)
    findings, sections = [], []
    for run in runs:
        search = _SEARCHES[run.search]
        format_finding = (
            search.format_finding(run) if run.get_figures("attacked_accuracy") else "No attack could be made."
        )
        findings.append(run.qualify_title(format_finding))
        sections += search.build_sections(run)
    sections += [Section(run.qualify_title("The table"), _describe_table(run), folded=True) for run in runs]
    notes = Counter(note for run in runs for note in run.notes)
    warnings = [
        note if notes[note] == len(runs) else run.qualify_title(note) for run in runs for note in run.notes
    ]
    names = ", ".join(dict.fromkeys(run.manifest.table.name for run in runs))
    return Report(f"Attacks on {names}", " ".join(findings), sections, list(dict.fromkeys(warnings)))


def _describe_table(run: Run) -> list[Element]:
    manifest = run.manifest
    columns = pd.DataFrame(manifest.columns)
    scores = pd.DataFrame([seed["leaks"] for seed in run.seeds]).mean()
    columns = columns.rename(columns={"name": "column", "valid": "valid values"})
    columns["accuracy alone"] = columns["column"].map(scores).astype(float)
    rules = pd.DataFrame({"Constraint": manifest.rules})
    return [
        f"{manifest.table.row_count:,} rows; {manifest.table.describe_criterion()}.",
        *(
            [Table(run.qualify_name("rules"), run.qualify_title("Column dependencies and rules"), rules)]
            if len(rules)
            else []
        ),
        Table(
            run.qualify_name("columns"),
            run.qualify_title("Columns and the leak check"),
            columns.sort_values("accuracy alone", ascending=False, kind="stable"),
            "Accuracy alone is the cross-validated balanced accuracy of a small tree on that one column. "
            f"From {manifest.leak_threshold:.0%} it is reported as a possible leak.",
            {"accuracy alone": format_percent},
        ),
    ]
