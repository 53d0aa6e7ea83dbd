"""Wrong kernels, and kernels that the dispatcher cannot see into. `# CAUSE` marks the line that must be named."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes

from tests.support.faults import BAD, TRIGGER, Faulty, gap
from tests.support.jobs import NAN, Job, Net, assert_same_bits, blamed_line, indices, watch
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.ranks


@torch.library.custom_op("sentinel_tests::halve", mutates_args=())
def halve(h: torch.Tensor) -> torch.Tensor:
    return h * (NAN if not h.is_contiguous() and h.abs().max() > 1e3 else 0.5)


halve.register_autograd(lambda ctx, gradient: gradient / 2)


def wrong_kernel():
    return Job(model=lambda: Faulty(lambda h, gap: halve((h + 1e4 * (gap == 0)).T).T), plant={(1, BAD): TRIGGER})


def test_a_wrong_kernel():
    culprit = watch(2, wrong_kernel)[0].culprit
    assert (culprit.verdict, culprit.origin.op, indices(culprit)) == ("kernel", "sentinel_tests.halve.default", [BAD])


def overflowing_variance():
    return Job(model=lambda: Net(nn.BatchNorm1d(10)), plant={(1, BAD): 1e31}, steps=3)


def test_an_overflow_inside_a_variance_is_no_kernel_fault_and_needs_no_eps():
    culprit = watch(2, overflowing_variance)[0].culprit
    assert (culprit.verdict, indices(culprit)) == ("data", [BAD])
    assert "too large" in culprit.advice and "eps" not in culprit.advice


def attends(h, gap):
    heads = h.view(len(h), 1, 2, 5)
    bias = 1e9 * (gap == 0).view(-1, 1, 1, 1).expand(-1, 1, 2, 2) * torch.tensor([[1.0, -1.0], [-1.0, 1.0]])
    return F.scaled_dot_product_attention(heads, heads, heads, bias).flatten(1)  # CAUSE


def wrong_attention(cured):
    """The flash kernel is replaced by one that fails on a large bias, as some builds' do."""
    name, library = "_scaled_dot_product_flash_attention_for_cpu", torch.library.Library("aten", "IMPL")
    real = torch.library.get_kernel(getattr(torch.ops.aten, name).default, "CPU")

    def flash(keys, *args, **kwargs):
        output, logsumexp = real.call_boxed(keys, *args, **kwargs)
        return output * (NAN if kwargs["attn_mask"].max() > 1e6 else 1), logsumexp

    library.impl(name, flash, "CPU", with_keyset=True)
    with sdpa_kernel([SDPBackend.MATH, *[SDPBackend.FLASH_ATTENTION] * (not cured)]):
        return Job("plain", model=lambda: Faulty(attends), plant={(0, BAD): TRIGGER}, steps=3).run().incidents


def test_the_attention_backend_that_is_clean_is_named():
    ((incident,),) = run_ranks(0, wrong_attention, False)
    (culprit,) = incident.culprits
    assert culprit.verdict == "kernel" and "MATH" in culprit.reason and "# CAUSE" in blamed_line(culprit)
    assert culprit.advice.startswith("run it under sdpa_kernel(SDPBackend.MATH)")
    assert run_ranks(0, wrong_attention, True) == [[]]


def launch(function, out, *inputs):
    """As Triton does, it writes behind the dispatcher's back."""
    with _disable_current_modes(), np.errstate(all="ignore"):
        out.detach().numpy()[...] = function(*(tensor.detach().numpy() for tensor in inputs))
    return out


class Scales(torch.autograd.Function):
    """`how` is where its result goes; it divides by `forward` on the way in, and by `backward` on the way back."""

    @staticmethod
    def forward(ctx, h, forward, backward, how):
        ctx.save_for_backward(backward)
        out = h if how == "in place" else getattr(torch, how)(h)
        if out is h:
            ctx.mark_dirty(h)
        return launch(np.divide, out, h, forward)

    @staticmethod
    def backward(ctx, gradient):
        return launch(np.divide, torch.empty_like(gradient), gradient, *ctx.saved_tensors), None, None, None


def passes_through(h, gap, how):
    quotient = h / gap  # CAUSE
    return Scales.apply(quotient, gap + 1, gap + 1, how)


def born_in_forward(h, gap, how):
    return Scales.apply(h * 1, gap, gap + 1, how)  # CAUSE


def born_in_backward(h, gap, how):
    return Scales.apply(h * 1, gap + 1, gap, how)  # CAUSE


def born_beside_a_masked_nan(h, gap, how):
    harmless = (-gap - 1).sqrt().nan_to_num()
    return Scales.apply(h + harmless, gap, gap + 1, how)  # CAUSE


def inverse(gap):
    return launch(np.reciprocal, torch.empty_like(gap), gap)


def born_with_no_function(h, gap, how):
    return h * inverse(gap)  # CAUSE


def hidden_kernel(fault, how):
    return Job(model=lambda: Faulty(lambda h, gap: fault(h, gap, how)), plant={(1, BAD): TRIGGER}, steps=3)


@pytest.mark.parametrize(
    ("fault", "how", "op", "stage"),
    [
        (passes_through, "empty_like", "aten.div.Tensor", "forward"),
        (passes_through, "zeros_like", "aten.div.Tensor", "forward"),
        (passes_through, "in place", "aten.div.Tensor", "forward"),
        (born_in_forward, "empty_like", "Scales", "forward"),
        (born_in_forward, "zeros_like", "Scales", "forward"),
        (born_in_backward, "empty_like", "Scales", "backward"),
        (born_beside_a_masked_nan, "empty_like", "Scales", "forward"),
        (born_with_no_function, None, "inverse", "forward"),
    ],
)
def test_a_kernel_outside_the_dispatcher(fault, how, op, stage):
    culprit = assert_same_bits(2, hidden_kernel, fault, how, leave_out=[2])[0].culprit
    assert (culprit.origin.op, culprit.stage, culprit.verdict, indices(culprit)) == (op, stage, "data", [BAD])
    assert "# CAUSE" in blamed_line(culprit)


def test_a_kernel_that_fails_in_place_is_named():
    culprit = watch(2, hidden_kernel, born_in_forward, "in place")[0].culprit
    assert (culprit.origin.op, culprit.verdict) == ("Scales", "data")


def leaves_a_row_unwritten(h, gap):
    factors = torch.empty_like(gap)  # CAUSE
    factors[gap > 0] = 1
    return h * factors


def reads_blank_memory():
    torch.use_deterministic_algorithms(True)  # torch then fills `empty` with NaN, as a used allocator may.
    return Job(model=lambda: Faulty(leaves_a_row_unwritten), plant={(1, BAD): TRIGGER}, steps=3)


def test_memory_that_is_read_unwritten_is_blamed():
    culprit = watch(2, reads_blank_memory)[0].culprit
    assert "# CAUSE" in blamed_line(culprit) and culprit.advice.startswith("use zeros") and indices(culprit) == [BAD]


def kernel_in_the_loop():
    return Job(
        loss=lambda model, batch: (model(batch[0]) * inverse_in_the_loop(gap(batch[0]))).mean(),
        plant={(1, BAD): TRIGGER},
    )


def inverse_in_the_loop(gap):
    out = torch.empty_like(gap)
    with np.errstate(all="ignore"):
        out.numpy()[...] = 1 / gap.numpy()
    return out


def test_a_kernel_that_no_replay_runs_blames_neither_empty_nor_the_machine():
    culprit = watch(2, kernel_in_the_loop)[0].culprit
    assert (culprit.verdict, culprit.origin) == ("unknown", None)
