"""The second-order sections of one path of a pole-zero model."""

import numpy as np
from scipy import signal

from widrow.validation import Array


def compute_sections(numerator: Array, delay: int, denominator: Array) -> Array:
    """Return sections for `scipy.signal.sosfilt`. SciPy's own conversion drops a delay, and takes only real filters."""
    is_nonzero = numerator != 0
    delay += int(is_nonzero.argmax())
    zeros, poles, gain = np.roots(numerator), np.roots(denominator), numerator[is_nonzero.argmax()]
    if numerator.dtype.kind != "c":
        sections = signal.zpk2sos(zeros, poles, gain)
    else:
        section_count = max(-(-max(len(zeros), len(poles)) // 2), 1)
        sections = np.hstack([_pair_roots(roots, section_count) for roots in (zeros, poles)])
        sections[0, :3] *= gain
    delay_sections = [(0, 0, 1, 1, 0, 0)] * (delay // 2) + [(0, 1, 0, 1, 0, 0)] * (delay % 2)
    return np.vstack([sections, *delay_sections])


def _pair_roots(roots: Array, section_count: int) -> Array:
    """Return a quadratic for each section, with neighbouring roots together."""
    padded = np.pad(roots[np.argsort(np.angle(roots))].astype(complex), (0, 2 * section_count - len(roots)))
    first, second = padded.reshape(-1, 2).T
    return np.column_stack([np.ones(section_count), -(first + second), first * second])
