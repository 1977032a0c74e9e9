"""Compare tuned kernels with the reference on random inputs, on whatever device they run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from lensq.kernels.awq import AwqWeight
from lensq.kernels.blocks import BLOCK_TOKENS, cache_shape
from lensq.kernels.layout import NO_SLOT, AttentionMetadata, Segments
from lensq.kernels.reference import ACTIVATIONS, Kernels
from lensq.kernels.shared_prefixes import prefix_table

# The largest error allowed in any element, as a share of its size plus the mean size in its tensor.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 6e-2}
# A value halfway between two 8-bit ones may round either way, so these get bfloat16's in any dtype.
EIGHT_BITS = ("int8_linear", "fp8_linear")

Case = Callable[[Kernels], list[Tensor]]
Recover = Callable[[str, Exception], bool]  # True if it has replaced the operation that failed


class KernelMismatchError(RuntimeError):
    """A tuned kernel or step disagrees with its plain version on this device."""


@dataclass(frozen=True)
class Shapes:
    """The sizes to check at. The defaults are small and awkward."""

    width: int = 72
    inner: int = 200
    heads: int = 6
    kv_heads: int = 2
    head_size: int = 64
    tower_width: int = 136
    tower_heads: int = 2
    tower_head_size: int = 64
    awq: tuple[int, int, int] = (384, 192, 128)  # inputs, outputs, group size
    awq_tokens: tuple[int, ...] = (1, 19, 300)
    segments: tuple[int, ...] = (1, 70, 129)
    # (queries, context) of each sequence, decodes first. A context of 0 is padding.
    sequences: tuple[tuple[int, int], ...] = (
        (1, 1),
        (1, 300),
        (1, 0),
        (2, 17),
        (70, 70),
        (45, 150),
    )
    # A step of decodes: (blocks of a shared prefix, each member's context). 0 blocks is no group.
    shared_prefixes: tuple[tuple[int, tuple[int, ...]], ...] = (
        (9, (145, 160, 300)),
        (4, (65, 90)),
        (0, (70, 0)),
    )


class Cases:
    """One method for each operation. It draws inputs, and returns a run of them on any kernels."""

    def __init__(self, shapes: Shapes, device: torch.device, dtype: torch.dtype, seed: int) -> None:
        self._shapes, self._device, self._dtype = shapes, device, dtype
        self._generator = torch.Generator().manual_seed(seed)
        self._tokens = sum(queries for queries, _ in shapes.sequences)

    def linear(self) -> Case:
        return self._linear("linear")

    def tower_linear(self) -> Case:
        return self._linear("tower_linear", self._shapes.tower_width)

    def tied_linear(self) -> Case:
        width, rows = self._shapes.width, min(self._shapes.inner, 1000)
        table, x = self._draw(rows, width) * width**-0.5, self._draw(self._tokens, width)
        token_ids = torch.randperm(rows, generator=self._generator).to(self._device, torch.int32)

        def run(kernels: Kernels) -> list[Tensor]:
            look_up, matmul = kernels.tied_linear(table)
            return [look_up(token_ids), look_up(token_ids[:1]), matmul(x)]

        return run

    def int8_linear(self) -> Case:
        return self._linear("int8_linear")

    def fp8_linear(self) -> Case:
        return self._linear("fp8_linear")

    def awq_linear(self) -> Case:
        inputs, outputs, group = self._shapes.awq
        words, zeros = (
            torch.randint(-(2**31), 2**31, (rows, outputs // 8), generator=self._generator).int()
            for rows in (inputs, inputs // group)
        )
        scales = self._draw(inputs // group, outputs).abs() * inputs**-0.5 / 4
        weight = AwqWeight(words.to(self._device), zeros.to(self._device), scales.half())
        bias = self._draw(outputs)
        steps = [self._draw(tokens, inputs) for tokens in self._shapes.awq_tokens]
        return lambda kernels: [
            kernels.awq_linear(weight, b)(x) for b in (None, bias) for x in steps
        ]

    def add_rms_norm(self) -> Case:
        return self._add_norm("add_rms_norm", self._shapes.width, parameters=1)

    def add_layer_norm(self) -> Case:
        return self._add_norm("add_layer_norm", self._shapes.tower_width, parameters=2)

    def gated_silu(self) -> Case:
        gate_up = self._draw(self._tokens, 2 * self._shapes.inner) * 4
        return lambda kernels: [kernels.gated_silu(gate_up)]

    def norm_heads(self) -> Case:
        shapes = self._shapes
        qkv = self._draw(self._tokens, shapes.heads + 2 * shapes.kv_heads, shapes.head_size) * 3
        weights = self._draw(shapes.heads + shapes.kv_heads, shapes.head_size)
        return lambda kernels: [kernels.norm_heads(qkv.clone(), weights, 1e-1)]

    def tower_rope(self) -> Case:
        qkv = self._draw(self._tokens, 3, self._shapes.tower_heads, self._shapes.tower_head_size)
        angles = self._draw(self._tokens, self._shapes.tower_head_size // 2).float() * 3
        return lambda kernels: [kernels.tower_rope(qkv.clone(), angles.cos(), angles.sin())]

    def rope_and_store(self) -> Case:
        shapes = self._shapes
        cache, metadata = self._paged(shapes.sequences)
        qkv = self._draw(self._tokens, shapes.heads + 2 * shapes.kv_heads, shapes.head_size)
        angles = self._draw(self._tokens, shapes.head_size // 2).float() * 3

        def run(kernels: Kernels) -> list[Tensor]:
            written = cache.nan_to_num(1.0)
            queries = kernels.rope_and_store(
                qkv, angles.cos(), angles.sin(), written, metadata.slots
            )
            return [queries, written]

        return run

    def paged_attention(self) -> Case:
        cache, metadata = self._paged(self._shapes.sequences)
        queries = self._draw(self._tokens, self._shapes.heads, self._shapes.head_size) * 2
        return lambda kernels: [kernels.paged_attention(queries, cache, metadata)]

    def grouped_attention(self) -> Case:
        """`paged_attention` again, with the members of each group scattered over the step."""
        shapes = self._shapes
        contexts = [context for _, members in shapes.shared_prefixes for context in members]
        order = torch.randperm(len(contexts), generator=self._generator)
        cache, metadata = self._paged(tuple((1, contexts[n]) for n in order.tolist()))
        places = order.argsort().split([len(members) for _, members in shapes.shared_prefixes])
        shared_prefixes = [
            (n, x.tolist()) for (n, _), x in zip(shapes.shared_prefixes, places, strict=True) if n
        ]
        for blocks, members in shared_prefixes:
            metadata.block_tables[members, :blocks] = metadata.block_tables[
                members[0], :blocks
            ].clone()
        rows = torch.from_numpy(prefix_table(shared_prefixes, len(contexts))).to(self._device)
        queries = self._draw(len(contexts), shapes.heads, shapes.head_size) * 2
        return lambda kernels: [
            kernels.paged_attention(queries, cache, replace(metadata, shared_prefixes=rows))
        ]

    def tower_attention(self) -> Case:
        shapes = self._shapes
        qkv = self._draw(sum(shapes.segments), 3, shapes.tower_heads, shapes.tower_head_size)
        qkv[:, 0] *= 2
        segments = Segments.of(shapes.segments, self._device)
        return lambda kernels: [kernels.tower_attention(qkv[:, 0], qkv[:, 1], qkv[:, 2], segments)]

    def _linear(self, operation: str, width: int | None = None) -> Case:
        width, inner = width or self._shapes.width, min(self._shapes.inner, 1024)
        x, bias = self._draw(self._tokens, width), self._draw(inner)
        weight = self._draw(inner, width) * width**-0.5
        forms = [(weight, None, None), *((weight, bias, name) for name in (None, *ACTIVATIONS))]
        # Most checkpoints are stored in bfloat16, and a kernel may pack such a weight apart.
        forms.append((weight.bfloat16().to(self._dtype), bias, None))
        return lambda kernels: [getattr(kernels, operation)(*form)(x) for form in forms]

    def _add_norm(self, operation: str, width: int, parameters: int) -> Case:
        residual = self._draw(self._tokens, width).float() * 3 + 1
        arguments = [self._draw(self._tokens, width), *self._draw(parameters, width), 1e-2]

        def run(kernels: Kernels) -> list[Tensor]:
            summed = residual.clone()
            return [getattr(kernels, operation)(summed, *arguments), summed]

        return run

    def _paged(self, sequences: tuple[tuple[int, int], ...]) -> tuple[Tensor, AttentionMetadata]:
        """Sequences in shuffled blocks, with NaN in every slot outside their contexts."""
        shapes = self._shapes
        counts, contexts = zip(*sequences, strict=True)
        width = max(contexts) // BLOCK_TOKENS + 1
        tables = torch.randperm(len(counts) * width, generator=self._generator).view(-1, width)
        cache = self._draw(*cache_shape(tables.numel(), shapes.kv_heads, shapes.head_size))
        slots: list[int] = []
        for table, (count, context) in zip(tables, sequences, strict=True):
            own = (table[:, None] * BLOCK_TOKENS + torch.arange(BLOCK_TOKENS)).flatten()
            cache[:, own[context:] // BLOCK_TOKENS, :, own[context:] % BLOCK_TOKENS] = torch.nan
            slots += own[context - count : context].tolist() or [NO_SLOT]

        def placed(values: object) -> Tensor:
            return torch.as_tensor(values).to(self._device, torch.int32)

        starts = placed([0, *accumulate(counts)])
        metadata = AttentionMetadata(
            starts, placed(contexts), placed(tables), placed(slots), counts.count(1), max(counts)
        )
        return cache, metadata

    def _draw(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device, self._dtype)


OPERATIONS = tuple(name for name in vars(Cases) if not name.startswith("_"))


def tolerance(operation: str, dtype: torch.dtype) -> float:
    return TOLERANCES[torch.bfloat16 if operation in EIGHT_BITS else dtype]


def check(
    kernels: Kernels,
    shapes: Shapes,
    device: torch.device,
    dtype: torch.dtype,
    operations: tuple[str, ...] = OPERATIONS,
    seed: int = 0,
    recover: Recover | None = None,
) -> dict[str, float]:
    """Return each operation's largest error. Raises `KernelMismatchError` past the tolerance."""

    def compare(operation: str, run: Case) -> float:
        pairs = zip(run(kernels), run(Kernels()), strict=True)
        error = max(_error(tuned, expected) for tuned, expected in pairs)
        if error > (allowed := tolerance(operation, dtype)):
            raise KernelMismatchError(
                f"{type(kernels).__name__}.{operation} is off the reference by "
                f"{error:.2g} in {dtype} on {device}; {allowed} is allowed"
            )
        return error

    cases, errors = Cases(shapes, device, dtype, seed), {}
    for operation in operations:
        run = getattr(cases, operation)()
        try:
            errors[operation] = compare(operation, run)
        except Exception as error:  # such as a kernel that does not compile
            if not (recover and recover(operation, error)):
                raise
            errors[operation] = compare(operation, run)
    return errors


def _error(tuned: Tensor, expected: Tensor) -> float:
    if (tuned.shape, tuned.dtype, tuned.is_contiguous()) != (expected.shape, expected.dtype, True):
        return torch.inf
    size = expected.float().abs()
    error = (tuned.float() - expected.float()).abs() / (size + size.mean() + 1e-9)
    return float(error.nan_to_num(torch.inf).max())
