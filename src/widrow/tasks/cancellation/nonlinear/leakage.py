"""Telling a curve from leakage: either makes the path's gain differ between the reference's quiet and loud intervals.

With leakage, the signal of interest keeps its gain throughout, so a curve explains little of the whitened primary.
"""

import numpy as np

from widrow.tasks.cancellation.engine import EngineOptions, Path
from widrow.tasks.cancellation.nonlinear.excerpts import select_excerpt, standardize_rows
from widrow.tasks.cancellation.nonlinear.screening import DistortionScreen, FitRequest
from widrow.validation import Array

_EXCERPT_SAMPLES = 8192
_MIN_GAIN_DB = 3.0  # in held-out error


def is_leakage_refuted(signals: Array, is_leaking: Array, options: EngineOptions) -> bool:
    """Return whether a curve explains the apparent leakage into the references that `is_leaking` marks.

    `signals` have a row for each reference and then for each primary. Only the most correlated pair is tested.
    """
    if options.signal_leakage or options.nonlinear is False or not is_leaking.any():
        return False
    from widrow.tasks.cancellation.nonlinear.fit import fit_transform

    rows = select_excerpt(signals[is_leaking.argmax()], _EXCERPT_SAMPLES)
    references, primaries = np.split(standardize_rows(signals[:, rows])[0], [len(is_leaking)])
    correlations = np.nan_to_num(primaries) @ np.nan_to_num(references).T * is_leaking / references.shape[1]
    channel, index = np.unravel_index(np.abs(correlations).argmax(), correlations.shape)
    path = Path.from_response(np.eye(len(references))[[index]] * correlations[channel, index], 0)
    path.energies[index] = 1
    suspects = DistortionScreen(references).find_suspects(primaries[channel], None, path, is_forced=True)
    fit = fit_transform(primaries[channel], references, FitRequest(path, suspects))
    return bool(fit and fit.gain_db > _MIN_GAIN_DB)
