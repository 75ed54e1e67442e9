import pytest
import torch

from advattack.hardware import use_exact_float32


def get_precisions():
    return [owner.fp32_precision for owner in (torch.backends.cuda.matmul, torch.backends.cudnn.conv)]


def test_exact_float32_restores_a_callers_precision():
    matmul = torch.backends.cuda.matmul
    original_precision, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with use_exact_float32():
            assert get_precisions() == ["ieee", "ieee"]
        assert get_precisions() == ["tf32", "tf32"]
    finally:
        matmul.fp32_precision = original_precision


def test_flag_that_torchs_exporter_reads_stays_readable():
    with use_exact_float32():
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(("caller_mode", "expected_mode"), [(0, 1), (2, 2)])
def test_deterministic_mode_is_enabled_with_cuda_and_restored(monkeypatch, caller_mode, expected_mode):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    torch.set_deterministic_debug_mode(caller_mode)
    try:
        with use_exact_float32():
            assert torch.get_deterministic_debug_mode() == expected_mode
        assert torch.get_deterministic_debug_mode() == caller_mode
        assert torch.utils.deterministic.fill_uninitialized_memory
    finally:
        torch.set_deterministic_debug_mode(0)


@pytest.mark.cuda
def test_atomic_accumulation_is_reproducible():
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(1_000_000, generator=generator).cuda()
    indices = torch.randint(8, values.shape, generator=generator).cuda()

    def count_distinct_sums():
        sums = [values.new_zeros(8).index_add(0, indices, values) for _ in range(10)]
        return len(torch.stack(sums).unique(dim=0))

    assert count_distinct_sums() > 1
    with use_exact_float32():
        assert count_distinct_sums() == 1
