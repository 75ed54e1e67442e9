import json
import shutil

import pytest
import torch
import toy_images
import toy_models
from snapshots import snapshot_directory
from toy_models import MODELS, VALIDATOR, Matcher

import advattack
from advattack import AdvattackError
from advattack.settings import settings
from advattack.tasks.base import Task

PIXEL = ["search=fgsm", "search.epsilon=2", "search.sweep=[]"]
NATURAL = ["space=natural", "space.strength=0.2", "search.budget=6", "audit=false"]
LATENT = [*MODELS, *VALIDATOR, "seeds=3", "search=random", "search.budget=300"]


@settings
class FirstLogitTask(Task):
    kind = "first_logit"

    def compute_margins(self, outputs, targets):
        return outputs[:, 0]


@pytest.fixture
def weak_weights(weights, tmp_path):
    """The planted weakness: every image of one class is nearly a tie."""
    model, (images, labels) = toy_images.build().eval(), toy_images.generate_stripes(60, 5)
    model.load_state_dict(torch.load(weights))
    with torch.no_grad():
        model[-1].bias[0] += 0.9 * model(images[labels == 1]).diff().min()
    torch.save(model.state_dict(), path := tmp_path / "weak.pt")
    return path


@pytest.mark.parametrize("search", [PIXEL, NATURAL], ids=["pixel", "natural"])
def test_regression_with_equal_clean_accuracy_exits_3(
    search, base_overrides, weights, weak_weights, cli, tmp_path
):
    run = advattack.run(*base_overrides, *search, output=tmp_path / "run")
    before = snapshot_directory(run.path)
    status, printed, _ = cli(
        "compare", run.path, f"classifier.weights={weak_weights}", "--to", tmp_path / "to"
    )
    assert status == 3
    assert "significantly worse" in printed
    (pair,) = json.loads((tmp_path / "to/comparison.json").read_text())["pairs"]
    assert (pair["search"]["verdict"], pair["clean"]["verdict"]) == ("worse", "no clear change")
    assert "New failures" in (tmp_path / "to/report.html").read_text()

    # The same directory then serves other weights, as in a CI job.
    same = advattack.compare(run, f"classifier.weights={weights}", to=tmp_path / "to")
    assert (same.worse, same.exit_status, same.search.change.mean) == (False, 0, 0)
    assert same.models[1].still_failing.all()
    assert snapshot_directory(run.path) == before


def test_latent_runs_are_paired_by_seed_and_class(tmp_path):
    run = advattack.run(*LATENT, output=tmp_path / "run")
    better = advattack.compare(run, classifier=Matcher(0.3, 7, gain=0.3), to=tmp_path / "better")
    assert (better.search.cases, better.search.verdict, better.worse) == (9, "better", False)
    assert len(better.models[1].still_failing) == run.summary["distinct"]
    assert better.models[1].still_failing.mean() < 0.2
    assert "random generator samples" in repr(better)
    reverse = advattack.compare(
        advattack.load(better.models[1].run.store), classifier=toy_models.classifier(), to=tmp_path / "back"
    )
    assert reverse.search.verdict == "worse"
    assert reverse.clean is None  # the first model was an in-memory object, and is gone
    assert "Clean accuracy is not tested" in repr(reverse)


def test_different_audit_is_refused_until_repeated(tmp_path):
    run = advattack.run(*LATENT, "seeds=1", "audit=false", output=tmp_path / "run")
    run = advattack.audit(run)
    summary = run.summary | {"audit": run.summary["audit"] | {"judges": {"older": "0" * 64}}}
    (run.path / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(AdvattackError, match="audited differently"):
        advattack.compare(run.path, to=tmp_path / "to")
    advattack.audit(run.path)
    assert advattack.compare(run.path, to=tmp_path / "to").search.change.mean == 0


def test_inverted_weights_get_a_verdict_instead_of_an_error(base_overrides, weights, tmp_path):
    run, state = advattack.run(*base_overrides, *PIXEL, output=tmp_path / "run"), torch.load(weights)
    torch.save(state | {name: -state[name] for name in ("4.weight", "4.bias")}, tmp_path / "backwards.pt")
    comparison = advattack.compare(run, f"classifier.weights={tmp_path / 'backwards.pt'}", to=tmp_path / "to")
    assert (comparison.clean.verdict, comparison.clean.new.mean) == ("worse", 1)


def test_unpaired_comparisons_are_refused(base_overrides, image_directory, tmp_path):
    data = shutil.copytree(image_directory, tmp_path / "photos")
    run, to = (
        advattack.run(*base_overrides, f"dataset.path={data}", *PIXEL, output=tmp_path / "run"),
        tmp_path / "to",
    )
    for overrides, destination, message in [
        (["search.epsilon=1"], to, "Only the model may differ.*search.epsilon was 2 and is now 1"),
        (["seeds=2"], to, "has not finished seed 1"),
        (["compare.tolerance=1"], to, "no setting compare.tolerance"),
        ([], run.path, "something other than a comparison"),
    ]:
        with pytest.raises(AdvattackError, match=message):
            advattack.compare(run, *overrides, to=destination)
    (data / "val/across/0.png").unlink()
    with pytest.raises(AdvattackError, match="The data changed"):
        advattack.compare(run, to=to)


def test_custom_task_is_refused_before_any_work(base_overrides, tmp_path):
    overrides = [*base_overrides, *NATURAL, "images=4", "control=0", "survey=0"]
    run = advattack.run(*overrides, task=FirstLogitTask(), output=tmp_path / "run")
    for command in (advattack.compare, advattack.repair):
        with pytest.raises(AdvattackError, match="require task=classification, got task=first_logit"):
            command(run, to=tmp_path / "to")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
