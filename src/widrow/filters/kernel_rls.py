"""Kernel recursive least squares, on random Fourier features."""

import math
from typing import Any, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike

from widrow.basis.fourier import compute_fourier_features
from widrow.errors import WidrowError
from widrow.filters.nonlinear import ExpandingRunner, NonlinearFilter
from widrow.filters.runner import FilterDesign
from widrow.filters.settings import FilterOptions, Setting
from widrow.filters.validation import as_finite_array
from widrow.validation import Array, DType, validate_integer

_LEVEL_BLOCK_SAMPLES = 128  # the input's level is measured over consecutive blocks of this length
_LEVEL_QUANTILE = 0.9  # of the deviations in a block, so that spikes have no effect
_GAUSSIAN_QUANTILE_SIGMAS = 1.645  # that quantile of the magnitude of Gaussian noise
_MAX_LEVEL_RISE_RATIO = 2  # a larger rise since the width was measured restarts the fit


def _validate_width(width: ArrayLike | None) -> float | list[float] | None:
    if width is None:
        return None
    widths = as_finite_array("width", width)
    if widths.ndim > 1 or widths.dtype.kind == "c" or not (widths > 0).all():
        raise WidrowError(f"width must be a positive number, or one for each column of x, not {width!r}")
    return cast(float | list[float], widths.tolist())


class _FixedWidthRunner(ExpandingRunner):
    """Expands with the kernel width `input_state["width"]` of each input. An input whose width is 0 is left out."""

    def compute_terms(self, rows: Array) -> Array:
        widths = self.input_state["width"]
        linear_terms = rows.reshape(len(rows), -1)
        feature_count = self.weight_shape[0] - linear_terms.shape[1]
        if not widths.any():
            return np.pad(linear_terms, [(0, 0), (0, feature_count)])
        # A gap is a zero in the features. It remains in the linear terms, where it suspends adaptation.
        inputs = np.where(np.isfinite(rows), rows, 0) / np.where(widths > 0, widths, np.inf)
        return np.hstack([linear_terms, compute_fourier_features(inputs.reshape(len(rows), -1), feature_count)])


class _MeasuredWidthRunner(_FixedWidthRunner):
    """Sets the widths from the level of the input, at sample indices that do not depend on the chunking."""

    def _run_chunk(self, x: Array, d: Array, output: Array, error: Array) -> int:
        start = 0
        while start < len(x):
            sample_count, widths = self._measure_widths(x[start:].reshape(len(x) - start, -1))
            part = slice(start, start + sample_count)
            divergence_offset = super()._run_chunk(x[part], d[part], output[:, part], error[:, part])
            if divergence_offset >= 0:
                return start + divergence_offset
            if widths is not None:
                self._replace_widths(widths)
            start += sample_count
        return -1

    def _measure_widths(self, x: Array) -> tuple[int, Array | None]:
        """Read `x` until the widths must change. Return the number of samples read, and any new widths."""
        state = self.input_state
        previous_count = int(self.workspaces[0].header["sample_count"])
        pending_count = previous_count % _LEVEL_BLOCK_SAMPLES
        samples = np.concatenate([state["level_block"][_LEVEL_BLOCK_SAMPLES - pending_count :], x])
        sample_count, widths = len(x), None
        if block_count := len(samples) // _LEVEL_BLOCK_SAMPLES:
            blocks = samples[: block_count * _LEVEL_BLOCK_SAMPLES].reshape(block_count, _LEVEL_BLOCK_SAMPLES, -1)
            if previous_count < _LEVEL_BLOCK_SAMPLES:
                parts = np.ma.masked_invalid(np.ascontiguousarray(blocks[0]).view(float))
                state["input_center"] = np.ma.median(parts, axis=0).filled(0).view(blocks.dtype)
            deviations = np.where(np.isfinite(blocks), np.abs(blocks - state["input_center"]), 0)
            rank = int(_LEVEL_QUANTILE * _LEVEL_BLOCK_SAMPLES)
            levels = np.partition(deviations, rank, axis=1)[:, rank] / _GAUSSIAN_QUANTILE_SIGMAS
            block_widths = levels * math.sqrt(len(self.delays) * x.shape[1])
            has_risen = (block_widths > _MAX_LEVEL_RISE_RATIO * state["width"]).any(axis=1)
            if has_risen.any():
                block_index = int(has_risen.argmax())
                sample_count = (block_index + 1) * _LEVEL_BLOCK_SAMPLES - pending_count
                widths = np.maximum(state["width"], block_widths[block_index])
        state["level_block"] = np.concatenate([state["level_block"], x[:sample_count]])[-_LEVEL_BLOCK_SAMPLES:]
        return sample_count, widths

    def _replace_widths(self, widths: Array) -> None:
        if self.input_state["width"].any():  # what was learned applies only to the old features
            for workspace in self.workspaces:
                workspace.weights[len(self.delays) * len(widths) : self.weight_shape[0]] = 0
                workspace.last_stable_weights[:] = workspace.weights
                workspace.rule_state[:] = 0
        self.input_state["width"] = widths


class KernelRLS(NonlinearFilter):
    """Kernel recursive least squares: it learns any smooth function of the delay line, in constant time and memory.

    This is `RLS` on the delayed samples and on random Fourier features of them, which approximate a Gaussian kernel.
    `weights` has a row for each delayed sample and then for each feature. The cost per sample is the square of their
    number. See Rahimi and Recht (2007), "Random features for large-scale kernel machines".

    Parameters
    ----------
    taps
        The number of delays. `delays`, `bias`, `weights` and `record_every` are as for every `Filter`.
    features
        The number of features. More can represent a more detailed function, or one of more taps.
    width
        The standard deviation of the kernel, in the units of `x`; one number, or one for each column. By default it is
        `sqrt(taps * columns)` times the level of the first 128 samples, during which the filter is linear. If the level
        later doubles, the width is measured again and the fit restarts.
    forgetting, delta, safeguards
        As for `RLS`. The default memory is 1,000 samples, or 16 for each weight of one input if that is more.

    Examples
    --------
    >>> x = np.random.default_rng(0).uniform(-2, 2, 2000)
    >>> output, error = KernelRLS(2).adapt(x, np.sin(2 * x))
    >>> bool(error[1000:].std() < 0.02)
    True
    """

    features = Setting(lambda features: validate_integer("features", features, 1))
    width = Setting[Any](_validate_width)

    def __init__(
        self,
        taps: int | None = None,
        features: int = 128,
        *,
        width: ArrayLike | None = None,
        forgetting: float | None = None,
        delta: float | None = None,
        safeguards: bool = True,
        **options: Unpack[FilterOptions],
    ) -> None:
        super().__init__(taps, forgetting, delta=delta, safeguards=safeguards, **options)
        self.features = features
        self.width = width
        self._fit_defaults_to_terms(forgetting)

    @property
    def current_width(self) -> Any:
        """The kernel width in use, for each column of `x`; 0 until it is measured. `weights` apply only with it."""
        if not (runner := cast(ExpandingRunner | None, self._runner)):
            return self.width or 0.0
        return runner.input_state["width"].reshape(runner.input_shape).copy()[()]

    def _count_terms(self, channel_count: int) -> int:
        term_count = self.taps * channel_count + self.features
        if term_count > self.MOST_WEIGHTS:
            raise WidrowError(
                f"KernelRLS takes at most {self.MOST_WEIGHTS:,} weights, but features={self.features:,} and "
                f"{self.taps * channel_count:,} delayed samples give {term_count:,}; reduce features or taps"
            )
        return term_count

    def _instantiate_runner(
        self, design: FilterDesign, dtype: DType, input_shape: tuple[int, ...], output_shape: tuple[int, ...]
    ) -> ExpandingRunner:
        channel_count = math.prod(input_shape)
        if np.shape(self.width) not in ((), (channel_count,)):
            raise WidrowError(f"width has {len(self.width)} values; pass 1, or one for each of {channel_count} columns")
        runner_class = _MeasuredWidthRunner if self.width is None else _FixedWidthRunner
        runner = runner_class(design, dtype, input_shape, output_shape, self._delays)
        runner.input_state["width"] = np.full(channel_count, self.width or 0.0)
        if self.width is None:
            runner.input_state["input_center"] = np.zeros(channel_count, design.precision)
            runner.input_state["level_block"] = np.zeros((_LEVEL_BLOCK_SAMPLES, channel_count), design.precision)
        return runner
