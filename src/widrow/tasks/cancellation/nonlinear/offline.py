"""The offline stage: after a channel's linear estimate, try one from transformed references."""

from collections.abc import Callable
from copy import replace
from typing import NamedTuple

import numpy as np

from widrow.tasks.cancellation.engine import EngineOptions, Path
from widrow.tasks.cancellation.estimator import ChannelEstimate, Segment
from widrow.tasks.cancellation.nonlinear.excerpts import filter_references
from widrow.tasks.cancellation.nonlinear.screening import MIN_SAMPLE_COUNT, DistortionScreen, FitRequest
from widrow.tasks.cancellation.nonlinear.transform import ReferenceTransform, make_phasor
from widrow.tasks.cancellation.preprocess import StandardizedSignal
from widrow.tasks.cancellation.spectra import filter_circularly
from widrow.tasks.cancellation.validate import compute_log_likelihood_ratio
from widrow.validation import Array

_MIN_LOG_LIKELIHOOD_RATIO = 20.0  # nats
_MAX_REFIT_COUNT = 2  # of the curves, once a time-varying path is known
_MAX_CARRIER_LOSS_FRACTION = 0.05  # of the power that the estimate with no carrier offset removes
_MIN_UNSHIFTED_POWER_FRACTION = 0.1  # of the primary; a fixed path that explains this much has no carrier offset


class PathFit(NamedTuple):
    """An estimate, with the segment that it was made from and the transform that gave that segment."""

    segment: Segment
    estimate: ChannelEstimate
    transform: ReferenceTransform | None = None


# Estimates one channel from references that have a row for each.
type PathFitter = Callable[[Array], PathFit]


class NonlinearStage:
    """Serves all channels of one segment. `references` have a row for each, and NaN in the gaps."""

    def __init__(self, references: Array, options: EngineOptions, *, has_leakage: bool) -> None:
        """A curve could fit the signal that leaks into a reference, so with `has_leakage` one is fitted on request."""
        self._is_forced = bool(options.nonlinear)
        may_leak = has_leakage or options.signal_leakage or options.crosstalk
        self._is_tested = not may_leak if options.nonlinear is None else options.nonlinear
        self._screen = DistortionScreen(references)

    def improve_fit(
        self, linear: PathFit, primary: StandardizedSignal, references: Array, fit_path: PathFitter
    ) -> PathFit:
        """Return the fit from transformed `references` if the evidence favours it, and otherwise `linear`."""
        if primary.valid_count < MIN_SAMPLE_COUNT or not (primary.scale and len(linear.segment.references)):
            return linear
        samples = primary.samples[: primary.sample_count]
        if len(primary.gap_indices):
            samples = np.where(primary.is_valid[: primary.sample_count], samples, np.nan)
        if request := self._test_channel(linear, primary, samples, references):
            return _fit_transformed(linear, primary, samples, references, request, fit_path)
        return linear

    def _test_channel(
        self, linear: PathFit, primary: StandardizedSignal, samples: Array, references: Array
    ) -> FitRequest | None:
        """Return what to fit, if the linear estimate is inadequate."""
        path, carrier_offset = _expand_path(linear), 0.0
        if linear.segment.dtype is complex and _may_be_shifted(path, primary):
            from widrow.tasks.cancellation.nonlinear.carrier import find_carrier

            carrier_offset, path = find_carrier(samples, references, path, is_causal=False) or (0.0, path)
        suspects = []
        if self._is_tested and (self._is_forced or not path.notes):  # a note says that the events of the primary leak
            # A time-varying gain follows the distortion, which would hide it.
            interference = _filter_mean_path(linear) if len(path.times) > 1 else linear.estimate.interference
            is_forced = self._is_forced or bool(carrier_offset)
            suspects = self._screen.find_suspects(samples, interference, path, is_forced=is_forced)
        return FitRequest(path, suspects, carrier_offset, self._is_forced) if suspects or carrier_offset else None


def _fit_transformed(
    best: PathFit,
    primary: StandardizedSignal,
    samples: Array,
    references: Array,
    request: FitRequest,
    fit_path: PathFitter,
) -> PathFit:
    """Return the fit with the highest likelihood. `samples` are those of `primary`, with NaN in its gaps."""
    from widrow.tasks.cancellation.nonlinear.fit import fit_transform

    target = samples
    for _ in range(1 + _MAX_REFIT_COUNT):
        fit = fit_transform(target, references, request)
        if not fit or fit.transform.is_identity:
            break
        transformed = fit.transform.apply(references)
        candidate = fit_path(transformed)._replace(transform=fit.transform)
        ratio = compute_log_likelihood_ratio(primary, candidate.estimate.interference, best.estimate.interference)
        is_required = not best.transform and (request.is_forced or _has_dominant_carrier(candidate, best, primary))
        if not candidate.estimate.path.taps or (ratio < _MIN_LOG_LIKELIHOOD_RATIO and not is_required):
            break
        best, path = candidate, _expand_path(candidate)
        if len(path.times) == 1 or not any(fit.transform.curves):
            break
        # The curves are refitted to the primary as it would be if the path were fixed.
        target = samples - best.estimate.interference[: len(samples)] + filter_references(transformed, path)
        request = request._replace(path=path)
    return best


def _has_dominant_carrier(candidate: PathFit, linear: PathFit, primary: StandardizedSignal) -> bool:
    """Return whether `candidate` has a carrier offset and removes nearly as much power as `linear`.

    Likelihood cannot decide this: a gain that is fast enough to follow the offset fits the signal of interest too.
    """
    if not (candidate.transform and candidate.transform.carrier_offset):
        return False
    power, linear_power = (primary.compute_residual(fit.estimate.interference).var() for fit in (candidate, linear))
    return bool(power < linear_power + _MAX_CARRIER_LOSS_FRACTION * (primary.samples.var() - linear_power))


def apply_transform(
    transform: ReferenceTransform, primary: StandardizedSignal, references: Array, apply_path: PathFitter
) -> PathFit:
    """Return the estimate of a `transform` that was fitted elsewhere. A carrier's frequency and phase are refitted."""
    transformed = transform.apply(references)
    fit = apply_path(transformed)
    if transform.carrier_offset:
        from widrow.tasks.cancellation.nonlinear.carrier import estimate_frequency

        products = (primary.samples * fit.estimate.interference.conj())[: primary.sample_count]
        frequency = estimate_frequency(products)
        phasor = make_phasor(frequency, len(products))
        fit = apply_path(transformed * phasor * np.sign(np.vdot(phasor, products)))
        transform = transform._replace(carrier_offset=(transform.carrier_offset + frequency + 0.5) % 1 - 0.5)
    return fit._replace(transform=transform)


def _filter_mean_path(fit: PathFit) -> Array:
    path, segment = fit.estimate.path, fit.segment
    return filter_circularly(segment.references.signals, path.weights.mean(axis=0), path.delay, segment.padded_length)


def _may_be_shifted(path: Path, primary: StandardizedSignal) -> bool:
    is_weak = path.energies.sum() < _MIN_UNSHIFTED_POWER_FRACTION * primary.valid_count
    return bool(is_weak or len(path.times) > 1)


def _expand_path(fit: PathFit) -> Path:
    """Return the path from all references, in their units before the segment standardised them."""
    path, references = fit.estimate.path, fit.segment.references
    weights = np.zeros((*path.weights.shape[:2], len(references.is_active)), fit.segment.dtype)
    weights[..., references.is_active] = path.weights / references.scales
    energies = np.zeros(len(references.is_active))
    energies[references.is_active] = path.energies
    return replace(path, weights=weights, energies=energies)
