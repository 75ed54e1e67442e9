import pytest
import torch
from torch import nn

from advattack.models.cuda_backend import capture_cuda_graph


@pytest.mark.cuda
def test_warm_up_and_capture_share_a_side_stream():
    torch.manual_seed(0)
    module, streams = nn.Linear(16, 4).cuda(), []
    hook = module.register_forward_pre_hook(lambda *_: streams.append(torch.cuda.current_stream()))
    run_graph, _ = capture_cuda_graph(module, (torch.randn(8, 16).cuda(),), half=False)
    hook.remove()

    assert len(streams) > 1
    assert set(streams) == {streams[0]}
    assert streams[0] != torch.cuda.default_stream()
    inputs = torch.randn(8, 16)
    torch.testing.assert_close(run_graph(inputs), module(inputs.cuda()))
