"""Direct NumPy reference implementations of the textbook recursions of the core filters."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import widrow


def iter_regressors(x, delays, bias):
    columns = x.reshape(len(x), -1)
    for n in range(len(x)):
        row = [columns[n - k] if n >= k else 0 * columns[0] for k in delays]
        yield np.concatenate([*row, np.ones(1 if bias else 0)])


def run_reference(make_update, x, d, delays, bias=False, initial_weights=None):
    """Return the errors, and the weights after each sample.

    `make_update(weights)` must return a function `update_weights(regressor, error)` that modifies `weights` in place.
    """
    weight_count = len(delays) * x[0].size + (1 if bias else 0)
    weights = np.zeros(weight_count, np.result_type(x, d, float)) + (0 if initial_weights is None else initial_weights)
    update_weights = make_update(weights)
    errors, history = [], []
    for regressor, desired in zip(iter_regressors(x, delays, bias), d, strict=True):
        errors.append(desired - weights @ np.where(np.isfinite(regressor), regressor, 0))
        if np.isfinite(regressor).all() and np.isfinite(desired):
            update_weights(regressor, errors[-1])
        getattr(update_weights, "finish_sample", lambda: None)()
        history.append(weights.copy())
    return np.array(errors), np.array(history)


def make_lms_update(weights, mu, momentum=0, leak=0):
    weight_change = np.zeros_like(weights)

    def update_weights(regressor, error):
        weight_change[:] = momentum * weight_change + (1 - momentum) * mu * error * regressor.conj()
        weights[:] = (1 - leak) * weights + weight_change

    return update_weights


def make_nlms_update(weights, mu, eps, leak=0):
    def update_weights(regressor, error):
        weights[:] = (1 - leak) * weights + mu * error * regressor.conj() / (eps + np.vdot(regressor, regressor).real)

    return update_weights


def make_block_lms_update(weights, mu, block, normalize):
    weight_change = np.zeros_like(weights)
    counter = itertools.count(1)

    def update_weights(regressor, error):
        weight_change[:] += mu * error * regressor.conj()

    def finish_sample():
        if next(counter) % block == 0:
            weights[:] += weight_change
            weight_change[:] = 0

    update_weights.finish_sample = finish_sample
    return update_weights


def make_rls_update(weights, forgetting, delta):
    correlation = delta * np.eye(len(weights), dtype=weights.dtype)

    def update_weights(regressor, error):
        correlation[:] = forgetting * correlation + np.outer(regressor.conj(), regressor)
        weights[:] += np.linalg.solve(correlation, regressor.conj()) * error

    return update_weights


class ReferenceCase(NamedTuple):
    make_filter: Callable
    make_update: Callable


def make_reference_case(filter_class, make_update, *, has_safeguards=False, **settings):
    return ReferenceCase(
        partial(filter_class, **settings, **({"safeguards": False} if has_safeguards else {})),
        partial(make_update, **settings),
    )


CORE_CASES = {
    "LMS": make_reference_case(widrow.LMS, make_lms_update, mu=0.002),
    "LMS with momentum": make_reference_case(widrow.LMS, make_lms_update, mu=0.002, momentum=0.7, leak=0.001),
    "NLMS": make_reference_case(widrow.NLMS, make_nlms_update, has_safeguards=True, mu=0.4, eps=0.1),
    "leaky NLMS": make_reference_case(widrow.NLMS, make_nlms_update, has_safeguards=True, mu=0.4, eps=0.1, leak=0.01),
    "block LMS": make_reference_case(
        widrow.FrequencyDomainLMS, make_block_lms_update, mu=0.002, block=16, normalize=False
    ),
    "RLS": make_reference_case(widrow.RLS, make_rls_update, has_safeguards=True, forgetting=0.99, delta=0.5),
}

# The classes that need only `taps`, and do not depend on the units of the signals.
SCALE_INVARIANT_CLASSES = [widrow.NLMS, widrow.RLS, widrow.FrequencyDomainLMS, widrow.FrequencyDomainKalman]
