"""Grad-CAM, the masks and the surrogate, on models as users write them."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from advattack import AdvattackError
from advattack.models.architectures.resnet import ResNet
from advattack.models.classifier_sources import InMemoryClassifier
from advattack.pixel.attacks.fgsm import Fgsm
from advattack.pixel.gradcam import GradCam
from advattack.pixel.masks import select_top_pixels
from advattack.pixel.runner import PixelRunner
from advattack.pixel.surrogate import Surrogate

IMAGES = torch.rand(4, 3, 12, 16, generator=torch.Generator().manual_seed(0))
CLASSES = torch.tensor([0, 1, 2, 0])


@pytest.fixture(autouse=True)
def seed_torch():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def wrap_network(network):
    return InMemoryClassifier(model=network).load("images", None)


def build_mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 12 * 16, 3))


class UntraceableCnn(nn.Module):
    """Reuses its layers, calls `view`, and branches on a value, so that it can be neither traced nor reordered."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2, self.norm = (
            nn.Conv2d(3, 4, 3, 1, 1),
            nn.Conv2d(4, 6, 3, 1, 1),
            nn.BatchNorm2d(4),
        )
        self.relu, self.pool, self.head = nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Linear(72, 3)

    def features(self, x):
        return self.pool(self.relu(self.conv2(self.pool(self.relu(self.norm(self.conv1(x)))))))

    def forward(self, x):
        return self.head(self.relu(self.features(x / 255 if x.max() > 2 else x).view(-1, 72)))


class Preprocessed(nn.Module):
    def __init__(self, function, network):
        super().__init__()
        self.function, self.network = function, network

    def forward(self, x):
        return self.network(self.function(x))


def test_gradcam_of_an_average_pooled_head_is_its_class_activation_map(victim, cnn, test_images):
    images, labels = torch.from_numpy(test_images[0]) / 255, torch.from_numpy(test_images[1])
    cam = torch.einsum("nc,nchw->nhw", cnn[-1].weight[labels], cnn[:7](images)).relu().detach()
    cam = F.interpolate(cam[:, None], (12, 16), mode="bilinear")[:, 0]
    gradcam = GradCam(victim, None, images[:4])
    assert gradcam.layer == "6"
    assert torch.allclose(gradcam(images, labels), cam / cam.amax((1, 2), True).clamp(min=1e-9), atol=1e-4)
    assert not any(module._forward_hooks for module in victim.modules())


def test_default_layer_of_other_architectures():
    assert GradCam(wrap_network(ResNet((3, 12, 16), 3, blocks=1)), None, IMAGES).layer == "layer3"
    gradcam = GradCam(wrap_network(UntraceableCnn()), None, IMAGES)
    assert (gradcam.layer, gradcam.tap.call) == ("pool", 2)


def test_named_layer_may_precede_an_inplace_layer(victim):
    heat = GradCam(victim, "1", IMAGES)(IMAGES, CLASSES)
    assert heat.max() == 1
    assert not torch.allclose(heat, GradCam(victim, None, IMAGES)(IMAGES, CLASSES))


@pytest.mark.parametrize(
    ("layer", "message"), [("conv3", "not a layer.*Did you mean conv"), ("head", "feature map")]
)
def test_a_wrong_layer_is_named(layer, message):
    with pytest.raises(AdvattackError, match=message):
        GradCam(wrap_network(UntraceableCnn()), layer, IMAGES)


def test_empty_maps_are_counted_and_leave_the_image_alone(create_config, tmp_path):
    network = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    )
    network[-1].weight.data = -network[-1].weight.data.abs()
    store = PixelRunner(
        create_config(tmp_path, network, search=Fgsm(mask="gradcam", sweep=[]), check=False)
    ).run()
    rows = store.evaluations().query("mask != 'none'")
    assert store.summary["empty_masks"] == 13
    assert (rows["linf"] == 0).all()
    assert rows.notna().all(axis=None)


@given(st.lists(st.integers(0, 20), min_size=1, max_size=4), st.integers(1, 5))
def test_a_control_mask_has_the_exact_area_and_the_highest_scores(areas, distinct):
    scores = torch.tensor(np.random.default_rng(distinct).integers(0, distinct, (len(areas), 4, 5)))
    masks = select_top_pixels(scores, torch.tensor(areas))
    assert masks.sum((1, 2)).tolist() == areas
    assert (scores.where(masks, 99).amin((1, 2)) >= scores.where(~masks, -1).amax((1, 2))).all()


def test_surrogate_applies_only_equivalent_rewrites(victim, cnn):
    assert Surrogate(victim, IMAGES).rewrites == ["batch norm folded", "channels last"]
    assert Surrogate(wrap_network(UntraceableCnn()), IMAGES).rewrites == []
    hooked = wrap_network(cnn)
    hooked.network[1].register_forward_hook(lambda module, inputs, output: output + 1)
    prepared = Surrogate(hooked, IMAGES)
    assert prepared.rewrites == ["channels last"]
    assert torch.allclose(prepared.compute_logits(IMAGES), hooked(IMAGES), atol=1e-4)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: lambda images: images.mean((2, 3)), "has no gradients"),
        (lambda: Preprocessed(torch.Tensor.detach, build_mlp()), "gives no gradient"),
        (lambda: Preprocessed(torch.round, build_mlp()), "gradient is zero"),
        (build_mlp, "needs a convolution.*search.mask=none"),
        (lambda: nn.Sequential(build_mlp(), nn.Linear(3, 2)), "has 2 classes, and the images have 3"),
    ],
)
def test_unsuitable_model_fails_before_creating_the_directory(create_config, tmp_path, model, message):
    with pytest.raises(AdvattackError, match=message):
        PixelRunner(create_config(tmp_path / "run", model(), check=False)).run()
    assert not (tmp_path / "run").exists()


def test_model_that_calls_view_is_supported(create_config, tmp_path):
    store = PixelRunner(create_config(tmp_path, UntraceableCnn(), search=Fgsm(sweep=[]), check=False)).run()
    assert store.summary["images"] == 13


def test_a_stated_area_needs_no_convolution(create_config, tmp_path):
    search = Fgsm(mask="gradient", area=0.25, sweep=[])
    rows = PixelRunner(create_config(tmp_path, build_mlp(), search=search, check=False)).run().evaluations()
    assert rows.groupby("mask")["mask_area"].mean().to_dict() == {"gradient": 0.25, "random": 0.25, "none": 1}


def test_wrong_preprocessing_stops_the_run(create_config, cnn, tmp_path):
    with pytest.raises(AdvattackError, match="agrees with only"):
        PixelRunner(
            create_config(tmp_path, classifier=InMemoryClassifier(model=cnn, input_range=(0, 255)))
        ).run()


def build_vit(**options):
    from timm.models import VisionTransformer

    return VisionTransformer(
        img_size=32, patch_size=4, num_classes=3, embed_dim=8, depth=2, num_heads=2, **options
    )


def build_swin():
    from timm.models import SwinTransformer

    sizes = {"embed_dim": 4, "depths": (1, 1), "num_heads": (1, 2), "window_size": 4}
    return SwinTransformer(img_size=32, patch_size=2, num_classes=3, **sizes)  # its last maps are 8 x 8 x 8


def build_convnext():
    from timm.models import ConvNeXt

    return ConvNeXt(num_classes=3, depths=(1, 1, 1, 1), dims=(4, 8, 8, 8), patch_size=1)


@pytest.mark.parametrize(
    ("build", "layer", "to_maps"),
    [
        (build_swin, "norm", lambda x: x.permute(0, 3, 1, 2)),
        (build_convnext, "stages", lambda x: x),
        (lambda: build_vit(global_pool="avg"), "blocks", lambda x: x[:, 1:].mT.unflatten(2, (8, 8))),
    ],
)
def test_gradcam_reads_the_last_maps_of_swin_convnext_and_a_pooled_vit(build, layer, to_maps):
    network, outputs, images = build().eval(), [], torch.rand(4, 3, 32, 32)
    actual = GradCam(wrap_network(network), None, images)(images, CLASSES)
    network.get_submodule(layer).register_forward_hook(lambda module, inputs, output: outputs.append(output))
    (gradient,) = torch.autograd.grad(network(images)[range(4), CLASSES].sum(), outputs[0])
    heat = (to_maps(gradient).mean((2, 3), keepdim=True) * to_maps(outputs[0])).sum(1, keepdim=True).relu()
    heat = F.interpolate(heat, (32, 32), mode="bilinear")[:, 0]
    assert actual.any()
    assert torch.allclose(actual, heat / heat.amax((1, 2), keepdim=True).clamp(min=1e-30), atol=1e-3)


def test_gradcam_finds_the_evidence_that_a_class_token_reads():
    network, labels = build_vit(), torch.arange(12) % 3
    images = 0.1 * torch.rand(12, 3, 32, 32)
    images[range(12), labels, :8, 24:] += 0.5
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(network(images), labels).backward()
        optimizer.step()
    gradcam = GradCam(wrap_network(network), None, images)
    mask = (gradcam(images, labels) >= 0.4).float()
    assert gradcam.layer == "blocks.1.norm1"
    assert mask[:, :8, 24:].mean() > max(0.8, 2.5 * mask.mean())


@pytest.mark.parametrize(
    ("build", "outputs", "record"),
    [
        (lambda: nn.Sequential(UntraceableCnn(), nn.Softmax(1)), "probabilities", "gradients"),
        (build_vit, "logits", "gradcam_layout"),
    ],
)
def test_old_result_of_a_misread_model_does_not_resume(create_config, tmp_path, build, outputs, record):
    classifier = InMemoryClassifier(model=build(), outputs=outputs, size=32 if build is build_vit else None)
    run = create_config(tmp_path, classifier=classifier, search=Fgsm(mask="gradcam", sweep=[]), check=False)
    manifest = PixelRunner(run).run().manifest
    del manifest[record]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(AdvattackError, match=record):
        PixelRunner(run).run()
