"""Direct NumPy reference implementations of the remaining filters, with the interface of references.py."""

from functools import partial

import numpy as np
from filters.references import make_block_lms_update, make_reference_case
from scipy.signal import lfilter

import widrow

ERROR_NONLINEARITIES = {
    "sign-error": np.sign,
    "sign-data": lambda error: error,
    "sign-sign": np.sign,
    "least-mean-fourth": lambda error: error * abs(error) ** 2,
    "log-cosh": lambda error: np.sign(error) * np.tanh(abs(error)),
    "correntropy": lambda error: error * np.exp(-(abs(error) ** 2) / 2),
}


def make_shaped_update(weights, mu, shape, scale=1, eps=None, leak=0):
    def update_weights(regressor, error):
        direction = np.sign(regressor).conj() if shape in ("sign-data", "sign-sign") else regressor.conj()
        if eps is not None and regressor.any():
            energy = np.vdot(regressor, regressor).real
            direction = direction * energy / (direction @ regressor) / (eps + energy)
        weights[:] = (1 - leak) * weights + mu * scale * ERROR_NONLINEARITIES[shape](error / scale) * direction

    return update_weights


def make_gngd_update(weights, mu, eps, rho):
    last_regressor, last_error = np.zeros_like(weights), 0

    def update_weights(regressor, error):
        nonlocal eps, last_regressor, last_error
        eps -= (
            rho
            * mu
            * (np.conj(error) * last_error * np.vdot(last_regressor, regressor)).real
            / (np.vdot(last_regressor, last_regressor).real + eps) ** 2
        )
        weights[:] += mu * error * regressor.conj() / (eps + np.vdot(regressor, regressor).real)
        last_regressor, last_error = regressor, error

    return update_weights


def make_variable_step_update(weights, mu, rho, min_mu, max_mu):
    last_regressor, last_error = np.zeros_like(weights), 0

    def update_weights(regressor, error):
        nonlocal mu, last_regressor, last_error
        mu = np.clip(mu + rho * (np.conj(error) * last_error * np.vdot(last_regressor, regressor)).real, min_mu, max_mu)
        weights[:] += mu * error * regressor.conj()
        last_regressor, last_error = regressor, error

    return update_weights


def make_set_membership_update(weights, bound, eps):
    def update_weights(regressor, error):
        if abs(error) > bound:
            weights[:] += (
                (1 - bound / abs(error)) * error * regressor.conj() / (eps + np.vdot(regressor, regressor).real)
            )

    return update_weights


def make_proportionate_update(weights, mu, proportion, eps):
    def update_weights(regressor, error):
        gains = 1 - proportion + proportion * np.abs(weights) / (np.abs(weights).mean() or 1)
        weights[:] += mu * error * gains * regressor.conj() / (eps + gains @ np.abs(regressor) ** 2)

    return update_weights


def make_affine_update(weights, mu, order, eps):
    history = []

    def update_weights(regressor, error):
        history.append((regressor, error + weights @ regressor))
        rows, desired = map(np.array, zip(*history[-order:], strict=True))
        gram = rows @ rows.conj().T + eps * np.eye(len(rows))
        weights[:] += mu * rows.conj().T @ np.linalg.solve(gram, desired - rows @ weights)

    return update_weights


def make_kalman_update(weights, drift, noise, uncertainty):
    covariance = uncertainty * np.eye(len(weights), dtype=weights.dtype)

    def update_weights(regressor, error):
        gain = covariance @ regressor.conj() / (noise + regressor @ covariance @ regressor.conj())
        weights[:] += gain * error
        updated = covariance - np.outer(gain, regressor @ covariance) + drift * np.eye(len(weights))
        covariance[:] = (updated + updated.conj().T) / 2

    return update_weights


def run_filtered_x(x, d, delays, mu, secondary, estimate, eps=None):
    """Return the errors and the final weights of filtered-x LMS."""
    rows = widrow.lag(x, delays=delays).reshape(len(x), -1)
    filtered = lfilter(estimate, 1, rows, axis=0)
    weights = np.zeros_like(filtered[0])
    control_history = [0] * len(secondary)
    errors = []
    for regressor, filtered_regressor, desired in zip(rows, filtered, d, strict=True):
        control_history = [weights @ regressor, *control_history[:-1]]
        errors.append(desired - np.dot(secondary, control_history))
        weights += (
            mu
            * errors[-1]
            * filtered_regressor.conj()
            / (1 if eps is None else eps + np.vdot(filtered_regressor, filtered_regressor).real)
        )
    return np.array(errors), weights


FAMILY_CASES = {
    "ProportionateNLMS": make_reference_case(
        widrow.ProportionateNLMS, make_proportionate_update, has_safeguards=True, mu=0.1, proportion=0.4, eps=1
    ),
    "AffineProjection": make_reference_case(
        widrow.AffineProjection, make_affine_update, has_safeguards=True, mu=0.2, order=4, eps=0.5
    ),
    "Kalman": make_reference_case(
        widrow.Kalman, make_kalman_update, has_safeguards=True, drift=1e-4, noise=0.5, uncertainty=2
    ),
    "GNGD": make_reference_case(widrow.GNGD, make_gngd_update, has_safeguards=True, mu=0.5, eps=5, rho=0.1),
    "VariableStepLMS": make_reference_case(
        widrow.VariableStepLMS, make_variable_step_update, mu=0.002, rho=1e-5, min_mu=1e-3, max_mu=0.003
    ),
    "SetMembershipNLMS": make_reference_case(
        widrow.SetMembershipNLMS, make_set_membership_update, has_safeguards=True, bound=0.7, eps=0.5
    ),
    "BlockLMS": make_reference_case(
        widrow.BlockLMS, partial(make_block_lms_update, normalize=False), mu=0.001, block=40
    ),
}

# These need only `taps`, and do not depend on the units of the signals.
FAMILY_SCALE_INVARIANT_CLASSES = [
    widrow.ProportionateNLMS,
    widrow.AffineProjection,
    widrow.GNGD,
    widrow.LatticeRLS,
    widrow.Kalman,
]

# Its output is not the weights times the input, so it has a separate reference implementation.
INDIRECT_FILTER_FACTORIES = {"FilteredXLMS": partial(widrow.FilteredXLMS, secondary=[0, 1, 0.3], estimate=[0, 0.8])}

# Their weights multiply the terms of an expansion. test_nonlinear.py compares them with the two functions below.
NONLINEAR_FILTER_FACTORIES = {
    "Volterra": partial(widrow.Volterra, order=2, spread=0),
    "KernelRLS": partial(widrow.KernelRLS, features=12),
}


def expand_volterra(x, terms, baseband=False):
    """Return a column for each of `terms`, whose factors are (delay, column of `x`)."""
    columns = []
    for term in terms:
        factors = [widrow.lag(x[:, column], delays=[delay])[:, 0] for delay, column in term]
        plain_count = len(term) - len(term) // 2 if baseband else len(term)
        columns.append(np.prod([*factors[:plain_count], *np.conj(factors[plain_count:])], axis=0))
    return np.column_stack(columns)


def expand_fourier(x, delays, widths, feature_count):
    """Return the delayed samples and their features. Saved weights rely on this seed and this order of draws."""
    rows = widrow.lag(x, delays=delays)
    inputs = np.nan_to_num(rows / widths).reshape(len(x), -1)
    rng = np.random.RandomState(0)
    phases = 2 * np.pi * rng.random_sample(feature_count)
    frequencies = rng.standard_normal((2, inputs.shape[1], feature_count))
    features = np.cos(inputs.real @ frequencies[0] + inputs.imag @ frequencies[1] + phases)
    return np.hstack([rows.reshape(len(x), -1), features])


SHAPE_CASES = {
    "sign-error": make_reference_case(
        widrow.NLMS, make_shaped_update, has_safeguards=True, mu=0.2, eps=0.1, shape="sign-error", scale=0.5
    ),
    "sign-data": make_reference_case(
        widrow.NLMS, make_shaped_update, has_safeguards=True, mu=0.2, eps=0.1, shape="sign-data"
    ),
    "sign-sign": make_reference_case(widrow.LMS, make_shaped_update, mu=0.002, shape="sign-sign", leak=0.001),
    "least-mean-fourth": make_reference_case(
        widrow.LMS, make_shaped_update, mu=0.001, shape="least-mean-fourth", scale=3
    ),
    "log-cosh": make_reference_case(widrow.LMS, make_shaped_update, mu=0.01, shape="log-cosh", scale=0.5),
    "correntropy": make_reference_case(widrow.LMS, make_shaped_update, mu=0.01, shape="correntropy", scale=2),
}
