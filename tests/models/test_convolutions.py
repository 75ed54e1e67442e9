import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from advattack.models.architectures.biggan import UpConvolution
from advattack.models.convolutions import rewrite_convolutions, trim_before_pools

REWRITTEN_LAYERS = [
    lambda: nn.Conv2d(64, 72, 3, padding=1),
    lambda: nn.Conv2d(64, 64, 3, padding=1, bias=False),
    lambda: UpConvolution(80, 64),
    lambda: nn.Conv2d(16, 3, 3, padding=1),
    lambda: nn.ConvTranspose2d(24, 17, 4, 2, 1),
    lambda: nn.ConvTranspose2d(8, 16, 4, 2, 1, bias=False),
]
UNCHANGED_LAYERS = [
    lambda: nn.Conv2d(64, 64, 3, padding=1, stride=2),
    lambda: nn.Conv2d(64, 64, 3, padding=1, dilation=2),
    lambda: nn.Conv2d(128, 128, 3, padding=1, groups=2),
    lambda: nn.Conv2d(64, 64, 3),
    lambda: nn.Conv2d(64, 64, (3, 1), padding=1),
    lambda: nn.ConvTranspose2d(64, 64, 4, 2, 1),
    lambda: nn.ConvTranspose2d(16, 16, 4, 2, 1, output_padding=1),
    lambda: nn.ConvTranspose2d(16, 16, 3, 2, 1),
]


class ParallelLayers(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, *maps):
        return [layer(x[:, : layer.in_channels]) for x in maps for layer in self.layers]


def test_rewritten_convolutions_match_at_any_size_and_batch_index():
    torch.manual_seed(0)
    module = ParallelLayers(make() for make in REWRITTEN_LAYERS + UNCHANGED_LAYERS).eval()
    maps = torch.randn(8, 128, 8, 8), torch.randn(9, 128, 7, 10), torch.randn(7, 128, 17, 21)
    program = torch.onnx.export(module, maps, dynamo=True, verbose=False)
    originals = {node for node in program.model.graph if node.op_type.startswith("Conv")}

    rewrite_convolutions(program.model)

    assert len(originals & set(program.model.graph)) == len(maps) * len(UNCHANGED_LAYERS)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    feed = {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), maps, strict=True)}
    backwards = session.run(None, {name: x[::-1].copy() for name, x in feed.items()})
    for actual, moved, expected in zip(session.run(None, feed), backwards, module(*maps), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=5e-5)
        np.testing.assert_array_equal(actual, moved[::-1])


@pytest.mark.parametrize("size", [(1, 1), (1, 5), (2, 2), (7, 7)])
def test_transposed_convolution_computes_no_padding_or_cropped_output(size):
    torch.manual_seed(0)
    layer, x = nn.ConvTranspose2d(8, 16, 4, 2, 1).eval(), torch.randn(3, 8, *size)
    program = torch.onnx.export(layer, (x,), dynamo=True, verbose=False)

    rewrite_convolutions(program.model)

    gathers = [node for node in program.model.graph if node.op_type == "Gather"]
    *windows, pixels = (node.inputs[1].const_value.numpy() for node in gathers)
    assert min(some.min() for some in windows) == 0
    assert sum(some.size for some in windows) == pixels.size == len(x) * 4 * size[0] * size[1]
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (actual,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    np.testing.assert_allclose(actual, layer(x).detach(), atol=5e-6)


class PooledConvolution(nn.Module):
    def __init__(self, pool, between=torch.relu, skip=False):
        super().__init__()
        self.convolution, self.in_channels = nn.Conv2d(8, 8, 3, padding=1), 8
        self.pool, self.between, self.skip = pool, between, skip

    def forward(self, x):
        x = self.between(self.convolution(x))
        return self.pool(x) + x.mean() if self.skip else self.pool(x)


def test_only_unread_pool_inputs_are_trimmed():
    torch.manual_seed(0)
    trimmed = [PooledConvolution(nn.MaxPool2d(2)), PooledConvolution(nn.MaxPool2d(2), between=nn.Identity())]
    whole = [
        PooledConvolution(nn.MaxPool2d(2, ceil_mode=True)),
        PooledConvolution(nn.MaxPool2d(3, 2)),
        PooledConvolution(nn.MaxPool2d(2, padding=1)),
        PooledConvolution(nn.MaxPool2d(2), skip=True),
        PooledConvolution(nn.MaxPool2d(2), between=nn.InstanceNorm2d(8)),
    ]
    module, x = ParallelLayers(trimmed + whole).eval(), torch.randn(2, 8, 7, 6)
    program = torch.onnx.export(module, (x,), dynamo=True, verbose=False)

    trim_before_pools(program.model)

    pads = [list(node.attributes["pads"].value) for node in program.model.graph if node.op_type == "Conv"]
    assert pads == [[1, 1, 0, 1]] * len(trimmed) + [[1, 1, 1, 1]] * len(whole)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    outputs = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    for actual, expected in zip(outputs, module(x), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=5e-6)
