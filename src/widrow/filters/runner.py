"""Execution of a filter with known shapes and dtype: calls the kernel on bounded chunks, and rolls back on failure."""

import math
from typing import Any, NamedTuple

import numpy as np

from widrow.filters.workspace import MemoryLayout, Workspace
from widrow.kernels.stream import UpdateRule, compile_adapt_kernel
from widrow.validation import Array, DType

# A kernel cannot be interrupted by Ctrl-C, so each call is limited to milliseconds.
_MAX_PRODUCTS_PER_CALL = 2**25
_MAX_ELEMENTS_PER_CALL = 2**16


class FilterDesign(NamedTuple):
    """An algorithm's update rule and working precision, specialised for one memory layout."""

    layout: MemoryLayout
    rule: UpdateRule
    precision: DType
    rule_state_size: int  # elements that the rule stores in addition to its header fields


class Runner:
    """One workspace for each output, and the compiled kernel that updates them."""

    def __init__(
        self, design: FilterDesign, dtype: DType, input_shape: tuple[int, ...], output_shape: tuple[int, ...]
    ) -> None:
        self.design = design
        self.dtype = dtype
        self.input_shape = input_shape
        self.output_shape = output_shape
        self.is_scalar = not (input_shape or output_shape)  # the kernel takes the samples of x and d as they are
        layout, rule, precision, rule_state_size = design
        self.weight_shape = (len(layout.weight_indices), *input_shape)  # for each output
        self.workspaces = [
            Workspace(layout, rule.fields, rule_state_size, precision) for _ in range(math.prod(output_shape))
        ]
        self.kernel = compile_adapt_kernel(rule, precision)
        self.max_chunk_samples = max(
            1,
            min(
                _MAX_ELEMENTS_PER_CALL // (layout.plane_count * layout.width),
                _MAX_PRODUCTS_PER_CALL // (layout.size + rule_state_size),
            ),
        )
        self.snapshots: list[Array] = []  # each of shape (snapshot_count, layout.size, output_count)

    def run(self, x: Array, d: Array, output: Array, error: Array | None) -> int:
        """Fill `output` and `error`, of shape (outputs, samples). Return the index of divergence, or -1 if none."""
        checkpoint = self.create_checkpoint()
        divergence_index = -1
        succeeded = False
        try:
            for start in range(0, len(x), self.max_chunk_samples):
                chunk = slice(start, start + self.max_chunk_samples)
                errors = np.empty_like(output[:, chunk]) if error is None else error[:, chunk]
                divergence_offset = self._run_chunk(x[chunk], d[chunk], output[:, chunk], errors)
                if divergence_offset >= 0:
                    divergence_index = start + divergence_offset
                    break
            succeeded = divergence_index < 0
        finally:
            if not succeeded:
                self.roll_back(checkpoint)
        return divergence_index

    def create_checkpoint(self) -> tuple[Any, ...]:
        """Return a copy of all the state that a call can change, for `roll_back`."""
        return [workspace.memory.copy() for workspace in self.workspaces], len(self.snapshots)

    def roll_back(self, checkpoint: tuple[Any, ...]) -> None:
        """Restore the state saved in `checkpoint`."""
        memory_backups, snapshot_count = checkpoint
        del self.snapshots[snapshot_count:]
        for workspace, memory in zip(self.workspaces, memory_backups, strict=True):
            workspace.memory[:] = memory

    def _run_chunk(self, x: Array, d: Array, output: Array, error: Array) -> int:
        """Process one chunk. Return the index of divergence within it, or -1 if none."""
        precision = self.design.precision
        header = self.workspaces[0].header
        record_every = header["record_every"]
        sample_count = len(x)
        snapshot_count = (header["sample_count"] % record_every + sample_count) // record_every if record_every else 0
        snapshots = np.empty((len(self.workspaces), snapshot_count * self.design.layout.size), precision)
        results = (output, error) if output.dtype == precision else np.empty((2, *output.shape), precision)
        x = np.ascontiguousarray(x, precision).ravel()
        columns = d.reshape(sample_count, -1).T
        for index, workspace in enumerate(self.workspaces):
            desired = np.ascontiguousarray(columns[index], precision)
            processed_count = self.kernel(
                workspace.memory, x, desired, results[0][index], results[1][index], snapshots[index]
            )
            if processed_count < sample_count:
                return processed_count
        if output.dtype != precision:
            output[:], error[:] = results
        if snapshot_count:
            self.snapshots.append(np.moveaxis(snapshots.reshape(len(snapshots), snapshot_count, -1), 0, -1))
        return -1

    def load_weights(self, weights: Array, bias: Array) -> None:
        """Load `weights` and `bias`, in the public shapes, into the workspaces."""
        columns = weights.reshape(*self.design.layout.weight_indices.shape, len(self.workspaces))
        for index, workspace in enumerate(self.workspaces):
            workspace.load_weights(columns[..., index], bias.flat[index % bias.size])

    def unpack_weights(self, weights: Array) -> Array:
        """Convert `weights` of shape (..., layout.size, outputs) to the public shape and dtype."""
        index = self.design.layout.weight_indices
        shape = (*weights.shape[:-2], *self.weight_shape, *self.output_shape)
        return weights[..., index, :].reshape(shape).astype(self.dtype)

    def restore_snapshots(self, weights: Array, bias: Array) -> None:
        """Set the recorded weights and biases from arrays in the public shapes."""
        layout = self.design.layout
        output_count = len(self.workspaces)
        snapshots = np.zeros((len(weights), layout.size, output_count), self.design.precision)
        snapshots[:, layout.weight_indices] = weights.reshape(len(weights), *layout.weight_indices.shape, output_count)
        if layout.has_bias:
            snapshots[:, -1] = bias.reshape(len(bias), output_count)
        self.snapshots = [snapshots] if len(snapshots) else []

    def get_recent_input(self, sample_count: int) -> Array:
        """Return the last `sample_count` samples of the input, oldest first."""
        return self.workspaces[0].get_recent_input(sample_count).reshape(sample_count, *self.input_shape)

    def export(self) -> dict[str, Any]:
        """Return the arguments and the state from which `Filter` can recreate this runner."""
        return {
            "dtype": self.dtype.name,
            "inputs": self.input_shape,
            "outputs": self.output_shape,
            "workspaces": [workspace.export() for workspace in self.workspaces],
            "snapshots": list(self.snapshots),
        }
