"""Every launch configuration builds for each chip, and fits it. No device is needed."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("triton")

from lensq.kernels import triton as triton_kernels

pytestmark = pytest.mark.slow

# The most shared memory that one program may have: A100; A10; L4 and L40S; H100; B200; RTX 5090.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
# The two 16-bit types launch the same tiles, and so does float32 on every chip. So each set of
# tiles is built once on the chip with the least shared memory, and each chip and type appears.
TARGETS = [(90, "bfloat16"), (89, "bfloat16"), (89, "float32"), (80, "float16")]
# These use the same tiles again, so only the largest of each kernel is built.
TARGETS += [(chip, "bfloat16", "largest") for chip in (86, 100, 120)] + [(90, "float16", "largest")]
PRODUCTS = {"_decode", "_prefix", "_prefill", "_tower", "_multiply"}
# Room for values parked outside the main loop. Tiles that are too large spill far more.
SPILLED_BYTES = 256


def compile_for(*target):
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.triton_compile", *map(str, target)]
    output = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2])
    return [json.loads(line) for line in output.splitlines()]


@pytest.fixture(scope="module")
def builds():
    pool = ThreadPoolExecutor(2)
    yield {target: pool.submit(compile_for, *target) for target in TARGETS}
    pool.shutdown(cancel_futures=True)


@pytest.fixture(params=TARGETS, ids=lambda target: "sm_{}-{}".format(*target))
def target(request):
    return request.param


@pytest.fixture
def kernels(builds, target):
    return builds[target].result()


def test_every_kernel_that_is_launched_is_compiled(kernels, target):
    sources = [path.read_text() for path in Path(triton_kernels.__file__).parent.glob("*.py")]
    launched = {name for source in sources for name in re.findall(r"^ +(_\w+)\[", source, re.M)}
    if target[0] < 89 or target[1] != "bfloat16":
        launched.remove("_round")
    assert {kernel["name"] for kernel in kernels} == launched >= PRODUCTS


def test_kernels_fit_shared_memory(kernels, target):
    assert [
        kernel for kernel in kernels if kernel["shared_bytes"] > 1024 * SHARED_KIB[target[0]]
    ] == []


def test_kernels_barely_spill(kernels):
    assert [kernel for kernel in kernels if kernel["spilled_bytes"] > SPILLED_BYTES] == []


def test_no_step_compiles_a_kernel_again(kernels):
    assert [kernel for kernel in kernels if kernel["recompiled"]] == []


def test_only_16_bit_products_use_tensor_cores(kernels, target):
    """In float32 they would round to TF32."""
    for kernel in kernels:
        expected = kernel["name"] in PRODUCTS and target[1] != "float32"
        assert kernel["tensor_cores"] == expected, kernel


def test_tensor_cores_are_fed_by_wide_asynchronous_loads(kernels):
    """Triton drops these without a word when it cannot prove that the rows are aligned."""
    assert [kernel for kernel in kernels if kernel["tensor_cores"] > kernel["prefetches"]] == []
