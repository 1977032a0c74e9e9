"""A part that fails its check at start is replaced, and the answers stay right."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from lensq.engine.executor import self_check
from lensq.engine.executor.step_inputs import StepInputs
from lensq.engine.layers.decoder import Decoder
from lensq.kernels.check import KernelMismatchError, Shapes, check
from lensq.kernels.fallback import FallbackKernels
from lensq.kernels.reference import Kernels
from lensq.kernels.triton import backend, decode_attention
from lensq.kernels.triton.tiles import Chip
from tests.support.engine_driver import AS_ON_A_GPU, PICTURES, Driver
from tests.support.samples import assert_same, reference

CPU = torch.device("cpu")


def failing(operation, compiles=True):
    """Kernels that fall back as Triton's do. The others are the reference's, which run quickly."""

    def wrong(self, *arguments):
        if not compiles:
            raise RuntimeError("out of resource: shared memory")
        return getattr(Kernels, operation)(self, *arguments) * 1.01

    fall_back = backend.TritonKernels.fall_back
    return type("Failing", (Kernels,), {operation: wrong, "fall_back": fall_back})()


def assert_falls_back(model, parts, caplog, **runtime):
    driver = Driver(model, 70, AS_ON_A_GPU | runtime, step_sequences=16, kernels="reference")
    assert driver.engine.runtime.fallbacks == parts
    assert [record.getMessage().split()[0] for record in caplog.records] == [*parts]
    assert (driver.engine.runner.graphs is None) == ("graphs" in parts)
    assert driver.engine.runtime.overlap == ("overlap" not in parts)
    for answer, conversation in zip(driver.together(PICTURES[:2]), PICTURES, strict=False):
        assert_same(answer, reference(model, conversation))


@pytest.mark.parametrize("compiles", [True, False])
@pytest.mark.parametrize(
    "parts",
    [
        ("gated_silu",),
        ("tower_attention",),
        ("paged_attention", "graphs"),
        ("rope_and_store", "graphs"),
    ],
    ids="+".join,
)
def test_a_kernel_that_is_wrong_or_does_not_compile_is_replaced(tiny, caplog, parts, compiles):
    assert_falls_back(tiny, parts, caplog, kernels=failing(parts[0], compiles))


def test_an_engine_does_not_start_if_the_fallback_is_wrong_too(tiny, monkeypatch):
    monkeypatch.setattr(FallbackKernels, "_attend", lambda self, queries, *_: queries)
    with pytest.raises(KernelMismatchError, match="tower_attention"):
        Driver(tiny, runtime={"kernels": failing("tower_attention")}, kernels="reference")


def test_nothing_falls_back_where_all_is_well(tiny, caplog):
    assert_falls_back(tiny, (), caplog)


def test_graphs_that_cannot_be_captured_are_dropped(tiny, caplog):
    def capture(run):
        raise RuntimeError("operation failed due to a previous error during capture")

    assert_falls_back(tiny, ("graphs",), caplog, capture=capture)


@pytest.mark.parametrize("grouped", [False, True])
def test_graphs_that_replay_wrongly_are_dropped(tiny, caplog, monkeypatch, grouped):
    forward = Decoder.__call__

    def one_token_short(self, token_ids, positions, metadata, *rest):
        if (metadata.shared_prefixes is not None) == grouped:
            contexts = metadata.context_lengths.clone()
            contexts[-1] -= 1
            metadata = replace(metadata, context_lengths=contexts)
        return forward(self, token_ids, positions, metadata, *rest)

    def replay(run):
        with monkeypatch.context() as patch:
            patch.setattr(Decoder, "__call__", one_token_short)
            run()

    assert_falls_back(tiny, ("graphs",), caplog, capture=lambda run: lambda: replay(run))


@pytest.mark.parametrize("lost", ["token_ids", "rejected"])
def test_overlap_that_feeds_a_step_wrongly_is_dropped(tiny, caplog, monkeypatch, lost):
    follow = StepInputs._follow

    def spoiled(self, feedback, sources):
        if (tensor := getattr(feedback, lost)) is not None:
            feedback = feedback._replace(**{lost: tensor * 0})
        follow(self, feedback, sources)

    monkeypatch.setattr(StepInputs, "_follow", spoiled)
    with pytest.raises(KernelMismatchError, match="takes its tokens from the device"):
        self_check.check_overlap(CPU)
    assert_falls_back(tiny, ("overlap",), caplog)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_fallbacks_match_the_reference(dtype):
    own = ("tower_attention", "paged_attention", "grouped_attention", "fp8_linear")
    assert check(FallbackKernels(), Shapes(), CPU, dtype, own).keys() == {*own}


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs in Triton's interpreter")
def test_without_the_kernel_for_shared_prefixes_each_sequence_reads_its_own(monkeypatch):
    monkeypatch.setattr(decode_attention, "_prefix", None)
    kernels, failed = backend.TritonKernels(), []
    shapes = Shapes(heads=1, kv_heads=1, shared_prefixes=((1, (17, 20)),))

    def recover(operation, error):
        failed.append(operation)
        return kernels.fall_back(operation)

    check(kernels, shapes, CPU, torch.float32, ("grouped_attention",), recover=recover)
    assert failed == ["grouped_attention"]


@pytest.mark.parametrize(
    ("version", "capability", "served"),
    [("2.11.0", 89, False), ("2.11.0", 90, True), ("2.12.0", 89, True), ("2.12.0", 86, False)],
)
def test_fp8_on_sm_89_needs_torch_2_12(monkeypatch, version, capability, served):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(f"{version}+cu130"))
    monkeypatch.setattr(Chip, "current", lambda: Chip(capability))
    assert backend.TritonKernels().quantizations == ("fp8",) * served
