"""Nonlinear paths and carrier offsets, against known systems."""

import json
import pickle

import numpy as np
import pytest
from cancellation.mixtures import IMPULSE_RESPONSE, compute_snr_db, make_ecg, make_lowpass_noise, make_mixture
from scipy.signal import lfilter

import widrow
from widrow.tasks.cancellation import segments
from widrow.tasks.cancellation.nonlinear.subsets import select_subset

SAMPLE_COUNT = 6000
CURVES = {
    "clipped": lambda x: x.clip(-1, 1),
    "clipped on one side": lambda x: np.minimum(x, 0.5),
    "saturating": np.tanh,
    "square": np.square,
}


def make_distorted_mixture(seed, curve=CURVES["clipped"]):
    """Return the primary, the reference and the clean signal."""
    rng = np.random.default_rng(seed)
    clean_signal, reference = make_ecg(rng, SAMPLE_COUNT), make_lowpass_noise(rng, SAMPLE_COUNT)
    return clean_signal + 3 * lfilter(IMPULSE_RESPONSE, 1, curve(reference)), reference, clean_signal


def make_radio_mixture(seed, carrier_offset):
    """Return the same for a transmitter with IQ imbalance and compression, 30 dB above the clean signal."""
    clean_signal, reference = np.random.default_rng(seed).standard_normal((2, SAMPLE_COUNT, 2)) @ [1, 1j] / 2**0.5
    transmitted = reference + 0.05 * reference.conj() - 0.04 * reference * abs(reference) ** 2
    received = lfilter(np.pad(IMPULSE_RESPONSE * np.exp(1j * np.arange(5)), (8, 0)), 1, transmitted)
    rotation = np.exp(2j * np.pi * carrier_offset * np.arange(SAMPLE_COUNT))
    return clean_signal + 30 * received * rotation, reference, clean_signal


@pytest.mark.parametrize(("seed", "name"), list(enumerate(CURVES)))
def test_distorted_path_is_cancelled_offline_and_live(seed, name):
    primary, reference, clean_signal = make_distorted_mixture(seed, CURVES[name])
    assert compute_snr_db(widrow.cancel(primary, reference).cleaned, clean_signal) > 28
    assert compute_snr_db(widrow.cancel(primary, reference, live=True).cleaned[4200:], clean_signal[4200:]) > 18


def test_fitted_curve_matches_the_true_curve_in_the_units_of_the_reference():
    primary, reference, _ = make_distorted_mixture(0, np.tanh)
    result = widrow.cancel(primary, 1e-3 * reference + 5)
    inputs, outputs = result.path.transform.sample_curve(0)
    assert np.corrcoef(outputs, np.tanh(1e3 * (inputs - 5)))[0, 1] > 0.9995
    assert "nonlinearity at -" in str(result)
    assert json.loads(json.dumps(result.as_dict()))["channels"][0]["curves"][0]["nonlinear"]
    assert "Fitted curve" in [axes.get_title() for axes in widrow.plot(result).axes]


@pytest.mark.parametrize("live", [False, True])
def test_option_overrides_detection(live):
    primary, reference, _ = make_distorted_mixture(0)
    assert widrow.cancel(primary, reference, nonlinear=False, live=live).path.transform is None
    primary, reference, clean_signal = make_mixture(np.random.default_rng(0), 3000)
    default, disabled, forced = (
        widrow.cancel(primary, reference, nonlinear=value, live=live) for value in (None, False, True)
    )
    np.testing.assert_array_equal(default.cleaned, disabled.cleaned)
    assert forced.path.transform.curves[0].distortion_db < -30
    assert compute_snr_db(forced.cleaned[2100:], clean_signal[2100:]) > 20


def test_invalid_option_is_rejected():
    with pytest.raises(widrow.WidrowError, match="nonlinear must be True or False"):
        widrow.Canceller(nonlinear="yes")
    with pytest.raises(widrow.WidrowError, match="nonlinear cannot be combined with method"):
        widrow.cancel(*make_distorted_mixture(0)[:2], nonlinear=False, method=widrow.NLMS(4))


def test_each_channel_and_reference_has_its_own_curve_despite_gaps():
    primary, reference, clean_signal = make_distorted_mixture(1)
    other = make_lowpass_noise(np.random.default_rng(2), SAMPLE_COUNT)
    primaries = np.column_stack([primary + 2 * other, clean_signal + reference + 2 * np.abs(other)])
    references = np.column_stack([reference, other, np.zeros(SAMPLE_COUNT)])
    primaries[1000:1200, 0], references[3000:3020, 1] = np.nan, np.inf
    result = widrow.cancel(primaries, references)
    assert [list(path.transform.get_distorting_curves()) for path in result.path] == [[0], [1]]
    np.testing.assert_array_equal(np.isnan(result.cleaned), np.isnan(primaries))
    for cleaned in result.cleaned[~result.uncleaned].T:
        assert compute_snr_db(cleaned, clean_signal[~result.uncleaned]) > 25


def test_curve_cleans_other_data_and_extrapolates():
    primary, reference, clean_signal = make_distorted_mixture(3)
    result = widrow.cancel(primary, 5 * reference + 3, fit_mask=np.arange(SAMPLE_COUNT) < 3000)
    assert compute_snr_db(result.cleaned[3000:], clean_signal[3000:]) > 28
    louder = 2 * reference[::-1]
    primary = clean_signal + 3 * lfilter(IMPULSE_RESPONSE, 1, louder.clip(-1, 1))
    assert compute_snr_db(result.apply(primary, 5 * louder + 3)[10:], clean_signal[10:]) > 20


def test_long_recording_has_a_curve_in_every_segment(monkeypatch):
    monkeypatch.setattr(segments, "_DEFAULT_SEGMENT_SAMPLES", SAMPLE_COUNT // 2)
    primary, reference, clean_signal = make_distorted_mixture(4)
    result = widrow.cancel(primary, reference)
    assert len(result.path.times) > 1
    for cleaned in (result.cleaned, result.apply(primary, reference)):
        assert compute_snr_db(cleaned, clean_signal) > 20


@pytest.mark.parametrize(("seed", "carrier_offset"), [(0, 0), (1, 2e-4), (2, -0.3)])
def test_radio_with_carrier_offset_is_cancelled(seed, carrier_offset):
    primary, reference, clean_signal = make_radio_mixture(seed, carrier_offset)
    result = widrow.cancel(primary[:4000], reference[:4000], fs=1e6)
    assert result.carrier_offset == pytest.approx(1e6 * carrier_offset, abs=1)
    assert "nonlinearity and IQ imbalance" in str(result)
    assert compute_snr_db(result.cleaned[20:], clean_signal[20:4000]) > 15
    assert compute_snr_db(result.apply(primary[4321:], reference[4321:])[20:], clean_signal[4341:]) > 15


def test_weaker_shifted_copy_and_unrelated_tone_are_preserved():
    _, reference, noise = make_radio_mixture(0, 0)
    phasor = np.exp(0.06j * np.arange(SAMPLE_COUNT))
    target = 0.3 * reference * phasor + 0.01 * noise
    result = widrow.cancel(reference + target, reference)
    assert compute_snr_db(result.cleaned, target) > 20
    assert widrow.cancel(phasor + 0.01 * noise, phasor**3 + 0.01 * reference).carrier_offset == 0


@pytest.mark.parametrize("is_complex", [False, True])
def test_live_state_resumes_with_any_chunking(is_complex, tmp_path, monkeypatch):
    primary, reference, clean_signal = make_radio_mixture(0, 0.01) if is_complex else make_distorted_mixture(0)
    expected = widrow.Canceller().process(primary, reference)
    assert compute_snr_db(expected[4200:], clean_signal[4200:]) > 10
    canceller, outputs, path = widrow.Canceller(), [], tmp_path / "canceller.json"
    for rows in np.split(np.arange(SAMPLE_COUNT), [1500, 2048, 2049, 2049, 5000]):
        previous = pickle.dumps(canceller)
        canceller = pickle.loads(previous)
        outputs.append(canceller.process(primary[rows], reference[rows]))
    np.testing.assert_allclose(np.concatenate(outputs), expected, atol=1e-6)

    widrow.save(pickle.loads(previous), path)
    np.testing.assert_allclose(widrow.load(path).process(primary[5000:], reference[5000:]), expected[5000:], atol=1e-6)
    monkeypatch.setattr("widrow.tasks.cancellation.live._CHECKPOINT_LAYOUT", "other")
    warm_started = widrow.load(path).process(primary[5000:], reference[5000:])
    assert compute_snr_db(warm_started, clean_signal[5000:]) > 10


def test_subset_selection_finds_the_true_regressors():
    rng = np.random.default_rng(0)
    regressors = rng.standard_normal((2000, 12))
    expected = np.array([1, 0.5, 0, 0, 2, 0, 0, 0, -1, 0, 0, 0])
    folds = np.column_stack([regressors, regressors @ expected + 0.1 * rng.standard_normal(2000)]).reshape(4, -1, 13)
    subset = select_subset(folds.mT @ folds, 2, 8, 2000)
    np.testing.assert_array_equal(subset.weights != 0, expected != 0)
    np.testing.assert_allclose(subset.weights, expected, atol=0.01)
    assert subset.gain_db == pytest.approx(10 * np.log10(5 / 0.01), abs=0.5)
