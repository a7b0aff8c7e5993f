"""Faulty sensors are repaired and named, and what the primary shares is not taken for a fault."""

import numpy as np
import pytest
from cancellation.mixtures import IMPULSE_RESPONSE, compute_snr_db, make_ecg, make_mixture
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal

import widrow

SAMPLE_COUNT = 12_000
INDICES = np.arange(SAMPLE_COUNT)
REFERENCE_FAULTS = {
    "has a step at 8.33 s": lambda reference: reference + 40 * (INDICES >= 3000),
    "has a drift": lambda reference: reference + 30 * INDICES / SAMPLE_COUNT,
    "is saturated at 8.33 s": lambda reference: np.where((INDICES >= 3000) & (INDICES < 3500), 100, reference),
}
offline_and_live = pytest.mark.parametrize("live", [False, True], ids=["offline", "live"])


@pytest.fixture(params=range(3), ids="seed{}".format)
def rng(request):
    return np.random.default_rng(request.param)


@offline_and_live
@pytest.mark.parametrize("description", REFERENCE_FAULTS)
def test_reference_fault_is_named_and_not_subtracted(description, live, rng):
    primary, reference, clean = make_mixture(rng, SAMPLE_COUNT)
    result = widrow.cancel(primary, REFERENCE_FAULTS[description](reference), fs=360, live=live)
    assert compute_snr_db(result.cleaned[6000:], clean[6000:]) > (12 if live else 20)
    assert np.abs(result.cleaned[4200:]).max() < np.abs(primary).max()
    assert f"Reference 1 {description}" in str(result)


@pytest.mark.parametrize("description", REFERENCE_FAULTS)
def test_suspected_fault_that_reaches_the_primary_is_removed(description, rng):
    _, reference, clean = make_mixture(rng, SAMPLE_COUNT)
    reference = REFERENCE_FAULTS[description](reference)
    result = widrow.cancel(clean + signal.lfilter(IMPULSE_RESPONSE, 1, reference), reference, fs=360)
    assert compute_snr_db(result.cleaned[10:], clean[10:]) > 20
    assert result.report.get_notes() == []


def test_step_between_segments_adds_no_offset(rng):
    clean, reference = rng.standard_normal((2, 300_000))
    cleaned = widrow.cancel(clean + 2 * reference, reference + 50 * (np.arange(300_000) > 170_000)).cleaned
    assert compute_snr_db(cleaned, clean) > 30


def test_constant_segment_of_primary_is_unchanged_and_the_rest_is_cleaned(rng):
    primary, reference, clean = make_mixture(rng, SAMPLE_COUNT)
    primary[:8000] = 1.5
    result = widrow.cancel(primary, reference, fs=360)
    assert_array_equal(result.cleaned[:8000], 1.5)
    assert compute_snr_db(result.cleaned[8000:], clean[8000:]) > 25
    assert "Channel 1 is constant at 0 s" in str(result)


@offline_and_live
def test_missing_reference_is_named(live, rng):
    primary, reference, clean = make_mixture(rng)
    result = widrow.cancel(primary, np.column_stack([reference, np.nan * reference]), fs=360, live=live)
    assert compute_snr_db(result.cleaned[1000:], clean[1000:]) > 18
    assert "Reference wrist is missing throughout" in result.text(["ECG"], ["chest", "wrist"])


@pytest.mark.parametrize("noise_std", [0, 1e-3])
def test_trigger_pulses_are_a_valid_reference(noise_std, rng):
    trigger = 1.0 * (INDICES % 1100 == 500)
    clean = 0.1 * rng.standard_normal(SAMPLE_COUNT)
    artifact = signal.lfilter(5 * np.exp(-np.arange(12) / 4), 1, trigger)
    result = widrow.cancel(clean + artifact, trigger + noise_std * rng.standard_normal(SAMPLE_COUNT))
    assert np.var(result.cleaned - clean) < 0.01 * artifact.var()
    assert "glitch" not in str(result)


@offline_and_live
def test_ac_coupling_of_the_primary_is_matched(live, rng):
    clean, reference = (
        make_ecg(rng, SAMPLE_COUNT),
        signal.lfilter([0.4], [1, -0.998], rng.standard_normal(SAMPLE_COUNT)),
    )
    primary = clean + signal.lfilter(*signal.butter(1, 0.5, "high", fs=360), reference)
    result = widrow.cancel(primary, reference, fs=360, live=live)
    assert compute_snr_db(result.cleaned[7000:], clean[7000:]) > (10 if live else 20)
    assert float(str(result).split("AC-coupled, with a time constant of ")[1].split()[0]) == pytest.approx(0.32, 0.3)
    if not live:
        assert compute_snr_db(result.apply(primary, reference)[1000:], clean[1000:]) > 20


def test_path_much_longer_than_any_window_is_removed_at_low_frequencies(rng):
    reference, clean = signal.lfilter([1], [1, -0.99], rng.standard_normal((2, 60_000)))
    slow = signal.sosfilt(signal.butter(2, (1 / 2000, 1 / 500), "band", output="sos"), reference)
    result = widrow.cancel(0.3 * clean + 5 * slow, reference)
    assert np.var(result.cleaned - 0.3 * clean) < 0.1 * np.var(5 * slow)


def test_live_repair_is_independent_of_chunking(rng):
    primary, reference, _ = make_mixture(rng, SAMPLE_COUNT)
    for add_fault in REFERENCE_FAULTS.values():
        reference = np.roll(add_fault(np.roll(reference, 700)), -700)
    canceller = widrow.Canceller(fs=360)
    chunks = zip(np.array_split(primary, 97), np.array_split(reference, 97), strict=True)
    actual = np.concatenate([canceller.process(*chunk) for chunk in chunks])
    assert_allclose(actual, widrow.Canceller(fs=360).process(primary, reference), atol=1e-9)


@pytest.mark.parametrize("chunk_size", [1, 500])
def test_canceller_rejects_reference_identical_to_primary(chunk_size, rng):
    samples, canceller = np.append(np.zeros(100), rng.standard_normal(400)), widrow.Canceller(fs=360)
    with pytest.raises(widrow.WidrowError, match="reference 1 is identical to channel 1"):
        [canceller.process(chunk, chunk) for chunk in samples.reshape(-1, chunk_size)]


def test_change_across_a_gap_in_a_live_reference_is_not_a_step(rng):
    reference = np.sin(INDICES / 300) + 0.001 * rng.standard_normal(SAMPLE_COUNT)
    primary = reference + 0.05 * rng.standard_normal(SAMPLE_COUNT)
    reference[3300:4200] = np.nan
    result = widrow.cancel(primary, reference, fs=360, live=True)
    assert result.report.get_notes() == []
    assert result.cleaned[10_000:].std() < 0.2


def test_live_reference_that_dies_at_the_start_has_no_lasting_effect(rng):
    primary, reference, _ = make_mixture(rng)
    dead = np.full(len(primary), np.nan)
    expected = widrow.Canceller(360).process(primary, np.column_stack([dead, reference]))
    dead[:5] = 1e-3 * rng.standard_normal(5)
    actual = widrow.Canceller(360).process(primary, np.column_stack([dead, reference]))
    assert_allclose(actual[1024:], expected[1024:])
