"""Images are validated while they exist, and no step holds all of a run's."""

import numpy as np
import pytest
import torch
import toy_models
from toy_models import MODELS, SMALL, VALIDATOR

import advattack
from advattack.latent.spaces.generator import GeneratorSpace
from advattack.models.classifier_sources import InMemoryClassifier
from advattack.validation.cascade import ValidatorCascade
from advattack.validation.distances import to_points

pytestmark = pytest.mark.usefixtures("no_report")


def test_audit_uses_the_searchs_verdicts_and_they_are_those_of_a_later_audit(tmp_path):
    seen, validator = [], toy_models.judge().eval()

    def counting(images):
        seen.append(len(images))
        return validator(torch.from_numpy(images)).detach().numpy()

    settings = {"judges": {"mine": counting}, "output": tmp_path / "now"}
    advattack.run(*MODELS, *SMALL, shared=True, **settings)  # as a cluster's task does, without an audit
    during, _ = sum(seen), seen.clear()
    now = advattack.run(*MODELS, *SMALL, **settings)
    assert sum(seen) < now.summary["misclassified"] / 3 < now.summary["misclassified"] < during
    unvalidated = advattack.run(*MODELS, *SMALL, audit=False, output=tmp_path / "later")
    assert advattack.audit(unvalidated, judges={"mine": counting}).read("audit").equals(now.read("audit"))
    assert 0 < now.summary["confirmed"] < now.summary["misclassified"]


def test_slow_validator_sees_only_what_a_fast_one_passed(monkeypatch):
    image_counts = {"slow": 0, "fast": 0}

    def validator(name, pixel):
        def logits(images):
            image_counts[name] += len(images)
            return np.stack([100 * (images[:, 0, 0, pixel] - 0.5), np.zeros(len(images))], 1)

        return InMemoryClassifier(model=logits).load("images", torch.device("cpu"), name)

    monkeypatch.setattr(
        ValidatorCascade,
        "_measure_latency",
        lambda cascade, validator: {"slow": 2, "fast": 1}[validator.name],
    )
    images = (torch.rand(200, 1, 2, 2, generator=torch.Generator().manual_seed(0)) > 0.5).float()
    cascade = ValidatorCascade({"slow": validator("slow", 0), "fast": validator("fast", 1)}, images[:8])
    cascade.warm_up()
    image_counts.update(slow=0, fast=0)
    assert np.array_equal(cascade.validate_images(images, 0), images[:, 0, 0].all(1))
    assert image_counts == {"fast": 200, "slow": images[:, 0, 0, 1].sum()}


def test_images_are_rendered_and_stored_in_batches(tmp_path, monkeypatch):
    overrides = [*MODELS, *SMALL, *VALIDATOR, "search=guided", "chunk=8", "labels=[0]"]
    whole = advattack.run(*overrides, output=tmp_path / "whole")
    sizes, render = [], GeneratorSpace.render
    monkeypatch.setattr(
        GeneratorSpace, "render", lambda space, z, cases: sizes.append(len(z)) or render(space, z, cases)
    )
    for name in (
        "spaces.generator.MAX_VALUES_IN_MEMORY",
        "searches.novelty.MAX_VALUES_IN_MEMORY",
        "audit.verdicts.GROUP_BYTES",
    ):
        monkeypatch.setattr(f"advattack.latent.{name}", 8 * 64)
    advattack.run(*overrides, seeds=1, output=tmp_path / "blocks")
    # This reads the first seed's pixels back.
    batched = advattack.run(*overrides, output=tmp_path / "blocks")
    assert max(sizes) == 8
    assert all(len(batched.read_row_group_sizes(shard)) > 1 for shard in batched.list_shards("audit"))
    assert batched.read("audit").equals(whole.read("audit"))
    assert len(batched.failures()) == whole.summary["distinct"] > 8
    assert all(
        torch.equal(ours[0], theirs[0])
        for ours, theirs in zip(batched.failures(), whole.failures(), strict=True)
    )


def test_large_images_point_is_that_of_its_small_copy():
    small = np.random.default_rng(0).integers(0, 256, (3, 3, 64, 64), np.uint8)
    assert torch.equal(to_points(small.repeat(8, 2).repeat(8, 3)), to_points(small))


@pytest.mark.parametrize("include_all", [False, True])
def test_failures_carry_the_verdicts(tmp_path, include_all):
    result = advattack.run(*MODELS, *SMALL, *VALIDATOR, output=tmp_path)
    index, audit = result.failures(everything=include_all).index, result.read("audit")
    expected = audit if include_all else audit[audit.distinct]
    for column in ("seed", "label", "step", "predicted", "confirmed", "distinct"):
        assert index[column].tolist() == expected[column].tolist()
    assert "realistic" in index
    result.list_shards("audit")[-1].unlink()
    with pytest.raises(advattack.AdvattackError, match="not to the end"):
        result.failures()
