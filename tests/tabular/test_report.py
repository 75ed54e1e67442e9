import pandas as pd
from sklearn.dummy import DummyClassifier

import advattack


def test_analyze_and_export_need_no_in_memory_inputs(run, make_frame, tmp_path):
    frame = make_frame(200).rename(columns={"amount": "<b>amount"}).replace({"device": {"mac": "=1+1"}})
    evade = run(frame, "search.budget=60", seeds=2, output="runs/evade")
    smote = run(frame, "search=ctgan_smote", "search.ctgan=false", seeds=2, output="runs/smote")
    page = advattack.analyze(tmp_path / "runs", to=tmp_path / "analysis").read_text()
    assert "<b>amount" not in page and "&lt;b&gt;amount" in page and "Rows before and after" in page

    tables = tmp_path / "analysis" / "tables"
    accuracy = pd.read_csv(tables / "smote_table4.csv", index_col="Metric").loc["Accuracy", "XGBoost"]
    assert accuracy.startswith(f"{smote.summary['attacked_accuracy']['xgboost']:.1%} ± ")
    evaded = pd.read_csv(tables / "evade_evasion.csv").loc[0, "Evaded, k = 3"]
    assert evaded.startswith(f"{evade.summary['evade']['evaded']:.1%}")

    assert advattack.export(smote.path, to=tmp_path / "all", everything=True) == 2 * 40
    adversarial_count = advattack.export(smote.path, to=tmp_path / "some")
    assert adversarial_count == smote.evaluations().query("set == 'smote'").success.sum() < 80
    assert "'=1+1" in set(pd.read_csv(tmp_path / "all" / "attacks.csv").device)


def test_run_without_attack_reports_and_exports(run, make_frame, tmp_path):
    frame = make_frame(60)
    constant_model = DummyClassifier(strategy="constant", constant=0).fit(
        frame.drop(columns="fraud"), frame.fraud
    )
    result = run(frame, models={"blind": constant_model})
    assert "no positive test row is correctly classified" in (result.path / "report.html").read_text()
    assert advattack.export(result.path, to=tmp_path / "rows") == 0
