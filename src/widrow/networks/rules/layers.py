"""The memory layout of layers of sign units, and the operations common to the Madaline kernels.

Each layer is a matrix with a row for each input, the bias last, and a column for each unit. Rows are padded to a
multiple of the SIMD vector length, so that a layer's units are computed in parallel lanes.
"""

from typing import NamedTuple

import numpy as np

from widrow.kernels.jit import inline
from widrow.kernels.simd.intrinsics import sign_lanes
from widrow.kernels.simd.pointers import Pointer
from widrow.kernels.simd.vectors import add, fma, is_within_power, load, mask_tail, reduce_sum, store, zeros
from widrow.validation import Array

LANE_COUNT = 8
_WIDE_LANE_COUNT = 4 * LANE_COUNT
LAYOUT_FIELD_COUNT = 4  # columns of `PackedLayers.layouts`


class PackedLayers(NamedTuple):
    """All weights in one array. `layouts` has a row for each layer: offset, fan-in, unit count and row stride."""

    weights: Array
    layouts: Array

    @classmethod
    def from_widths(cls, widths: list[int], dtype: type) -> PackedLayers:
        """Allocate zero weights. `widths` runs from the input count to the output count."""
        fan_ins, unit_counts = np.array(widths[:-1]), np.array(widths[1:])
        strides = unit_counts + -unit_counts % LANE_COUNT
        sizes = (fan_ins + 1) * strides
        return cls(
            np.zeros(sizes.sum(), dtype), np.column_stack([np.cumsum(sizes) - sizes, fan_ins, unit_counts, strides])
        )

    def get_matrices(self) -> list[Array]:
        """Return a view of each layer's matrix, without the padding."""
        return [
            self.weights[start : start + (fan_in + 1) * stride].reshape(-1, stride)[:, :unit_count]
            for start, fan_in, unit_count, stride in self.layouts
        ]


class NetworkView(NamedTuple):
    """Pointers to the layers and work buffers, for kernels. Each buffer has `capacity` elements per layer."""

    weights: Pointer
    layouts: Pointer
    output_index: int  # of the output layer
    capacity: int
    inputs: Pointer
    sums: Pointer
    trial_inputs: Pointer
    trial_sums: Pointer
    steps: Pointer
    usage_counts: Pointer
    rank_keys: Pointer


class LayerView(NamedTuple):
    """The pointers and sizes of one layer of a `NetworkView`."""

    matrix: Pointer
    fan_in: int
    unit_count: int
    stride: int
    inputs: Pointer
    sums: Pointer
    steps: Pointer


@inline
def get_layer(network: NetworkView, index: int, is_trial: bool) -> LayerView:
    """Return layer `index`. With `is_trial`, its inputs and sums are scratch buffers for evaluating a change."""
    layout = network.layouts + LAYOUT_FIELD_COUNT * index
    offset = index * network.capacity
    inputs, sums = (network.trial_inputs, network.trial_sums) if is_trial else (network.inputs, network.sums)
    return LayerView(
        network.weights + layout[0],
        layout[1],
        layout[2],
        layout[3],
        inputs + offset,
        sums + offset,
        network.steps + offset,
    )


@inline
def compute_sums(layer: LayerView) -> None:
    """Compute each unit's weighted sum, s = w . x + bias."""
    matrix = layer.matrix
    fan_in = layer.fan_in
    stride = layer.stride
    inputs = layer.inputs
    wide_end = stride - stride % _WIDE_LANE_COUNT
    for unit in range(0, wide_end, _WIDE_LANE_COUNT):
        wide_sums = load(matrix + fan_in * stride + unit, _WIDE_LANE_COUNT)
        for i in range(fan_in):
            wide_sums = fma(inputs[i], load(matrix + i * stride + unit, _WIDE_LANE_COUNT), wide_sums)
        store(layer.sums + unit, wide_sums)
    for unit in range(wide_end, stride, LANE_COUNT):
        # Two accumulators halve the length of the FMA dependency chain.
        even_sums = load(matrix + fan_in * stride + unit, LANE_COUNT)
        odd_sums = zeros(matrix, LANE_COUNT)
        for i in range(1, fan_in, 2):
            even_sums = fma(inputs[i - 1], load(matrix + (i - 1) * stride + unit, LANE_COUNT), even_sums)
            odd_sums = fma(inputs[i], load(matrix + i * stride + unit, LANE_COUNT), odd_sums)
        if fan_in % 2:
            even_sums = fma(inputs[fan_in - 1], load(matrix + (fan_in - 1) * stride + unit, LANE_COUNT), even_sums)
        store(layer.sums + unit, add(even_sums, odd_sums))


@inline
def propagate_forward(network: NetworkView, first_index: int, is_trial: bool) -> None:
    """Propagate the sums of layer `first_index` through the sign activations to the output layer."""
    for index in range(first_index, network.output_index):
        layer, next_layer = get_layer(network, index, is_trial), get_layer(network, index + 1, is_trial)
        for unit in range(0, layer.stride, LANE_COUNT):
            store(next_layer.inputs + unit, sign_lanes(load(layer.sums + unit, LANE_COUNT)))
        compute_sums(next_layer)


@inline
def add_scaled(factor: float, vector: Pointer, addend: Pointer, result: Pointer, length: int) -> None:
    """Compute result = factor * vector + addend, with `length` rounded up to a multiple of `LANE_COUNT`."""
    for k in range(0, length, LANE_COUNT):
        store(result + k, fma(factor, load(vector + k, LANE_COUNT), load(addend + k, LANE_COUNT)))


@inline
def compute_input_energy(layer: LayerView) -> float:
    """Return |x|^2, including the bias input of 1. A step of 1 changes a unit's sum by this amount."""
    energy_lanes = zeros(layer.inputs, LANE_COUNT)
    for i in range(0, layer.fan_in, LANE_COUNT):
        inputs = mask_tail(load(layer.inputs + i, LANE_COUNT), layer.fan_in - i)
        energy_lanes = fma(inputs, inputs, energy_lanes)
    return float(reduce_sum(energy_lanes) + 1)


@inline
def clear_steps(layer: LayerView) -> None:
    """Set every unit's step to zero."""
    for unit in range(0, layer.stride, LANE_COUNT):
        store(layer.steps + unit, zeros(layer.steps, LANE_COUNT))


@inline
def apply_steps(layer: LayerView) -> None:
    """Add `step * inputs` to each unit's weights, and `step` to its bias."""
    for unit in range(0, layer.stride, LANE_COUNT):
        steps, column = load(layer.steps + unit, LANE_COUNT), layer.matrix + unit
        if not is_within_power(steps, 0):
            for i in range(layer.fan_in):
                store(column, fma(layer.inputs[i], steps, load(column, LANE_COUNT)))
                column += layer.stride
            store(column, add(steps, load(column, LANE_COUNT)))
