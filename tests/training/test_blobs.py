import torch

from advattack.data.builtin import Cifar10
from advattack.models.trained import get_bundled_path, load_trained
from advattack.training.blobs import destroy_shapes


def test_bundled_cifar10_guide_is_confident_on_real_images_only(data_directory):
    test, (guide, _) = Cifar10().load("test"), load_trained(get_bundled_path("cifar10", "guide", "guide"))
    images, labels = torch.from_numpy(test.pixels[:200]) / 127.5 - 1, torch.from_numpy(test.labels[:200])
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        melted, gone = destroy_shapes(images)
    real, blobs = (guide(some).softmax(1)[range(200), labels] >= 0.9 for some in (images, melted))
    assert real.float().mean() > 0.5
    assert blobs[gone == 1].float().mean() < 0.04
    assert blobs[gone == 0].float().mean() > 0.3
