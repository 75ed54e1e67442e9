import numpy as np
import pandas as pd
import pytest
import torch
from toy_models import MODELS, SMALL, VALIDATOR

import advattack
from advattack.config.experiments import build_experiment
from advattack.imaging import to_bytes
from advattack.latent.context import SearchContext
from advattack.latent.spaces.generator import sample_baseline_latents
from advattack.models.generator_sources import BundledGenerator
from advattack.validation.embeddings import load_embedder
from advattack.validation.probe import SIDE

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("no_report")]


def read_rows(result):
    return result.evaluations().drop(columns="latent")


@pytest.mark.parametrize("dataset", ["mnist", "cifar10"])
def test_outputs_depend_on_their_row_alone_and_the_classifier_keeps_float32(dataset):
    context = SearchContext(build_experiment([f"dataset={dataset}", "device=cuda"]))
    assert context.warm_up()["backend"] == {"generator": "cuda graph, float16", "classifier": "cuda graph"}
    rng = np.random.default_rng(0)
    latents = rng.standard_normal((context.space.batch_size, context.space.dimensions)).astype(np.float16)
    labels, some = (
        rng.integers(10, size=context.space.batch_size),
        rng.permutation(context.space.batch_size)[:100],
    )
    probabilities = context.victim.query(context.space.render(latents, labels))
    assert np.array_equal(
        context.victim.query(context.space.render(latents[some], labels[some])), probabilities[some]
    )
    images = context.space.render(latents[some], labels[some]).cpu()
    assert (
        np.abs(context.victim.classifier.cpu()(images).softmax(1).numpy() - probabilities[some]).max() < 2e-5
    )


@pytest.mark.parametrize("search", ["ea", "mils", "guided"])
def test_run_is_the_same_alone_and_among_others(tmp_path, search):
    overrides = [f"search={search}", *SMALL, "device=cuda", "audit=false"]
    together = read_rows(advattack.run(*overrides, output=tmp_path / "all"))
    alone = read_rows(advattack.run(*overrides, seeds=[1], labels=[4], workers=1, output=tmp_path / "one"))
    pd.testing.assert_frame_equal(together.query("seed == 1 and label == 4").reset_index(drop=True), alone)


def test_gpu_run_is_audited_on_a_cpu_but_not_continued_there(tmp_path):
    on_gpu = advattack.run(*MODELS, *SMALL, *VALIDATOR, device="cuda", output=tmp_path / "gpu").summary
    advattack.run(*MODELS, *SMALL, device="cuda", audit=False, output=tmp_path / "later")
    on_cpu = advattack.audit(tmp_path / "later", *VALIDATOR, device="cpu").summary
    assert on_cpu["confirmed"] == pytest.approx(on_gpu["confirmed"], rel=0.1)
    assert advattack.export(tmp_path / "gpu", to=tmp_path / "png", everything=True) == on_gpu["misclassified"]
    with pytest.raises(advattack.AdvattackError, match="device was cuda and is now cpu"):
        advattack.run(*MODELS, *SMALL, seeds=3, device="cpu", output=tmp_path / "later")


def test_callers_module_stays_on_its_device(tmp_path):
    import toy_models

    module = toy_models.classifier().cuda()
    advattack.run(*toy_models.GENERATOR, *SMALL, classifier=module, device="cpu", output=tmp_path)
    assert module.weight.device == torch.device("cuda:0")


def test_dinov2_in_the_gpus_precision_gives_the_cpus_features(hub):
    generator = BundledGenerator().load("cifar10", torch.device("cpu"))
    pixels = to_bytes(generator(*sample_baseline_latents(generator, 10, 10)))
    on_gpu, on_cpu = (load_embedder(SIDE, torch.device(name))(pixels) for name in ("cuda:0", "cpu"))
    assert (on_gpu * on_cpu).sum(1).min() > 0.99
