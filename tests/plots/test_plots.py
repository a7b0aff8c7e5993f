import copy
import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import signal

import widrow
from widrow.plots.overview import CancellationOverview
from widrow.tasks.cancellation.engine import Path
from widrow.tasks.cancellation.report import ChannelReport, Report


@pytest.fixture(autouse=True)
def headless_backend():
    plt.switch_backend("agg")


def make_cancellation(rng, sample_count, channel_count=1, fs=None, dtype=float, path=None):
    time_varying_path = Path(
        rng.standard_normal((5, 9, 2)),
        np.arange(5) * sample_count // 5,
        -2,
        50,
        (sample_count // 2,),
        np.array([3.0, 1.0]),
    )
    report = Report(
        sample_count,
        fs,
        "a test",
        tuple(ChannelReport(k, path or time_varying_path, None) for k in range(channel_count)),
        0,
    )
    cleaned, interference = rng.standard_normal((2, sample_count, channel_count)).astype(dtype)
    cleaned[sample_count // 3 : sample_count // 2] = np.nan
    return widrow.Cancellation(
        cleaned, 5 * interference, np.zeros(sample_count, bool), report, 0, np.ones(channel_count), None
    )


def render_panels(figure):
    figure.savefig(io.BytesIO(), dpi=20)
    return {axes.get_title(): axes for axes in figure.axes}


def test_overview_is_independent_of_block_size_and_matches_scipy_welch(rng):
    primary = rng.standard_normal((20_011, 2)).cumsum(axis=0)
    single_block, multi_block = (CancellationOverview(primary.shape, primary.dtype, 8000) for _ in range(2))
    single_block.add_block(primary, primary / 2)
    for block in np.split(primary, [1, 2, 700, 9000, 9001]):
        multi_block.add_block(block, block / 2)
    for name in ("minima", "maxima", "energy", "close_up", "spectra", "spectrogram"):
        np.testing.assert_allclose(getattr(multi_block, name), getattr(single_block, name))
    np.testing.assert_array_equal(single_block.maxima[0].max(axis=0), primary.max(axis=0))
    expected = signal.welch(primary, 8000, np.hanning(1026)[1:-1], axis=0)[1]
    np.testing.assert_allclose(single_block.spectra[0, 1:-1], expected[1:-1])


def test_cancellation_plot_shows_signals_path_and_reference_contributions(rng):
    result = make_cancellation(rng, 600, fs=100)
    panels = render_panels(widrow.plot(result, names=[r"$\bad$"], references=["left", "_right"]))
    np.testing.assert_allclose(panels["Before"].lines[0].get_ydata(), (result.cleaned + result.interference)[:, 0])
    np.testing.assert_allclose(panels["After"].lines[0].get_ydata(), result.cleaned[:, 0])
    np.testing.assert_allclose(
        panels["Removed"].lines[0].get_ydata(), (result.interference + 0 * result.cleaned)[:, 0], atol=1e-12
    )
    assert panels["After"].get_xlim() == (0, 6)
    assert "Path from left over time" in panels
    assert len(panels["Removed (dB), by reference"].get_legend().texts) == 2


def test_cancellation_plot_selects_channels_with_most_db_removed(rng):
    result = make_cancellation(rng, 20_000, channel_count=40)
    labels = [axes.get_ylabel() for axes in widrow.plot(result).axes if axes.get_ylabel().startswith("channel")]
    assert labels == [f"channel {number}" for number in range(35, 41)]
    assert widrow.plot(result, channels=3).axes[0].get_ylabel() == "channel 3"


def test_audio_plot_shows_spectrograms_and_echo_reduction(rng):
    panels = render_panels(widrow.plot(make_cancellation(rng, 48_000, fs=16000)))
    assert all(panels[f"channel 1, {stage}"].images for stage in ("before", "after", "removed"))
    echo_axes = next(axes for title, axes in panels.items() if title.startswith("Power removed"))
    assert echo_axes.lines[0].get_ydata()[0] == pytest.approx(10 * np.log10(26), abs=0.5)


def test_complex_signal_plot_includes_negative_frequencies(rng):
    panels = render_panels(widrow.plot(make_cancellation(rng, 500, fs=1e6, dtype=complex)))
    assert panels["Spectra (dB)"].lines[0].get_xdata()[0] == -5e5


@pytest.mark.parametrize(
    ("sample_count", "fs", "value"), [(2, None, 1), (3000, 8000, 0), (3000, 8000, np.nan), (4000, 50, np.nan)]
)
def test_cancellation_plot_accepts_short_constant_and_nan_signals(sample_count, fs, value, rng):
    result = make_cancellation(rng, sample_count, fs=fs, path=Path.make_empty(0))
    constant = np.full((sample_count, 1), value, float)
    assert "Spectra (dB)" in render_panels(widrow.plot(copy.replace(result, cleaned=constant, interference=constant)))


def test_filter_plot_shows_weights_and_frequency_response():
    panels = render_panels(widrow.plot(widrow.NLMS(delays=[0, 3], weights=[1, 0.5]), fs=100))
    assert panels["Weights"].lines[0].get_xydata().tolist() == [[0, 1], [3, 0.5]]
    frequencies, gains = panels["Frequency response (dB)"].lines[0].get_data()
    np.testing.assert_allclose(
        gains, 20 * np.log10(abs(signal.freqz([1, 0, 0, 0.5], worN=frequencies, fs=100)[1])), atol=1e-9
    )


def test_filter_plot_shows_recorded_weights(rng):
    adaptive_filter = widrow.NLMS(2, record_every=10)
    x = rng.standard_normal(200)
    adaptive_filter.adapt(x, 3 * x)
    trajectory = render_panels(widrow.plot(adaptive_filter))["Recorded weights"].lines[0]
    np.testing.assert_array_equal(trajectory.get_ydata(), adaptive_filter.recorded_weights[:, 0])


def test_plot_rejects_unsupported_type():
    with pytest.raises(widrow.WidrowError, match="not ndarray"):
        widrow.plot(np.zeros(3))


def test_plot_unmanaged_figure_bypasses_pyplot_and_unknown_option_raises():
    from matplotlib import pyplot

    adaptive_filter = widrow.NLMS(2, weights=[1, 0.5])
    figure_numbers = pyplot.get_fignums()
    assert widrow.plot(adaptive_filter, managed=False).axes
    assert pyplot.get_fignums() == figure_numbers
    with pytest.raises(widrow.WidrowError, match="'names'"):
        widrow.plot(adaptive_filter, names=["a"])
