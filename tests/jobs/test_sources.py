import numpy as np
import pytest

from widrow.jobs.sources import ResampledSource, StackedSource


def make_tones(rate, seconds=0.5):
    times = np.arange(round(rate * seconds))[:, None] / rate
    return 6e4 + np.sin(2 * np.pi * times * [50, 3000])


@pytest.mark.parametrize(("old_rate", "new_rate"), [(44100, 16000), (8000, 48000), (48000, 44100), (8001.5, 8000)])
def test_resampled_source_matches_signal_at_new_rate_for_any_slicing(old_rate, new_rate):
    source = ResampledSource(make_tones(old_rate), old_rate, new_rate)
    expected = make_tones(new_rate)
    resampled = source[:]
    assert abs(len(resampled) - len(expected)) <= 1
    np.testing.assert_allclose(resampled[400 : len(expected) - 400], expected[400:-400], atol=1e-3)
    np.testing.assert_allclose(
        np.vstack([source[start : start + 997] for start in range(0, len(resampled), 997)]), resampled, rtol=1e-13
    )


def test_stacked_source_truncates_or_pads_with_nan():
    stacked = StackedSource([np.ones((2, 1)), np.full((9, 1), 2.0)], 4)
    np.testing.assert_array_equal(stacked[1:7], [[1, 2], [np.nan, 2], [np.nan, 2]])
    np.testing.assert_array_equal(stacked[3:], [[np.nan, 2]])
