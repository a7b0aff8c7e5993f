"""The two tiled passes over a filter's weights for a block of samples: convolution and weight update."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from widrow.kernels.jit import inline
from widrow.kernels.simd.pointers import Pointer
from widrow.kernels.simd.vectors import (
    REGISTER_BYTES,
    conjugate,
    fma,
    is_within_power,
    load,
    mask_tail,
    sliding_fma,
    store,
    zeros,
)
from widrow.kernels.stream import (
    StateRecord,
    UpdateRule,
    get_delay_line,
    get_run,
    get_weights,
    noop,
    skip_block_processing,
)
from widrow.validation import DType

MAX_BLOCK_SIZE = 16  # samples
_MIN_BLOCK_SIZE = 8  # samples
_REAL_TILE_REGISTERS = 8  # SIMD registers in a tile of weights
_COMPLEX_TILE_REGISTERS = 4


class BlockPasses(NamedTuple):
    """The `inline` functions for one dtype. Runs of weights are zero-padded to a multiple of `block_size`."""

    block_size: int
    # (weights, samples, length, outputs): returns `outputs` plus this run's contribution to the block.
    convolve_block: Callable[..., Any]
    # (weights, gains, samples, length, retention): adds conj(gain * regressor) for each sample of the block, then
    # multiplies the weights by `retention` unless it is None.
    accumulate_updates: Callable[..., None]


@functools.cache
def make_block_passes(dtype: DType) -> BlockPasses:
    """Build the passes for `dtype`. Short blocks leave few errors to correct; wide tiles need few loads."""
    block_size = max(_MIN_BLOCK_SIZE, 2 * REGISTER_BYTES // dtype.itemsize)
    tile_registers = _COMPLEX_TILE_REGISTERS if dtype.kind == "c" else _REAL_TILE_REGISTERS
    tile_size = max(block_size, tile_registers * REGISTER_BYTES // dtype.itemsize)

    @inline
    def convolve_block(weights: Pointer, samples: Pointer, length: int, outputs: Any) -> Any:
        for k in range(0, length & -tile_size, tile_size):
            outputs = sliding_fma(weights + k, tile_size, samples + k, outputs)
        for k in range(length & -tile_size, length, block_size):
            outputs = sliding_fma(weights + k, block_size, samples + k, outputs)
        return outputs

    @inline
    def accumulate_updates(weights: Pointer, gains: Pointer, samples: Pointer, length: int, retention: Any) -> None:
        for k in range(0, length & -tile_size, tile_size):
            tile = conjugate(sliding_fma(gains, block_size, samples + k, conjugate(load(weights + k, tile_size))))
            store(weights + k, tile if retention is None else fma(retention, tile, zeros(weights, tile_size)))
        for k in range(length & -tile_size, length, block_size):
            remainder = conjugate(sliding_fma(gains, block_size, samples + k, conjugate(load(weights + k, block_size))))
            remainder = remainder if retention is None else fma(retention, remainder, zeros(weights, block_size))
            store(weights + k, remainder if k + block_size <= length else mask_tail(remainder, length - k))

    return BlockPasses(block_size, convolve_block, accumulate_updates)


@functools.cache
def make_frozen_rule(uses_blocks: bool, dtype: DType) -> UpdateRule:
    """Return the rule for a filter with fixed weights."""
    block_size, convolve_block, _ = make_block_passes(dtype)
    max_power = np.finfo(dtype).max

    @inline
    def process_block(state: StateRecord, d: Pointer, output: Pointer, error: Pointer, count: int) -> int:
        processed_count = 0
        while processed_count + block_size <= count:
            current_samples = get_delay_line(state) + state.position + processed_count
            outputs = zeros(d, block_size)
            for run in range(state.run_count):
                input_offset, weight_offset, length = get_run(state, run)
                outputs = convolve_block(
                    get_weights(state) + weight_offset, current_samples + input_offset, length, outputs
                )
            if not is_within_power(outputs, max_power):
                break
            store(output + processed_count, outputs)
            processed_count += block_size
        return processed_count

    return UpdateRule(
        f"frozen {uses_blocks}", (), noop, noop, noop, process_block if uses_blocks else skip_block_processing
    )
