import numpy as np
import pytest
from scipy import signal

import widrow

CHANNEL = np.array([0.2j, 1, -0.4 + 0.1j, 0.2j, 0.1])


def get_points(name):
    return widrow.Equalizer(name).constellation.points


def simulate_link(rng, name, snr_db, symbol_count=5000, channel=CHANNEL, offset=0):
    transmitted = rng.choice(get_points(name), symbol_count)
    received = signal.lfilter(channel, 1, transmitted)
    noise = rng.standard_normal((symbol_count, 2)) @ (
        [0.5**0.5, 0.5**0.5 * 1j] if np.iscomplexobj(received) else [1, 0]
    )
    received = received + noise * 10 ** (-snr_db / 20)
    return transmitted, received * np.exp(2j * np.pi * offset * np.arange(symbol_count)) if offset else received


def compute_symbol_error_rate(symbols, transmitted):
    """Return the fraction of the symbols that are wrong or NaN."""
    return np.mean(~(np.abs(symbols[: len(transmitted) - 20] - transmitted[:-20]) <= 1e-3))


def compute_blind_symbol_error_rate(symbols, transmitted, rotation_count):
    rotated = (
        symbols * np.exp(2j * np.pi * rotation_index / rotation_count) for rotation_index in range(rotation_count)
    )
    return min(
        compute_symbol_error_rate(np.roll(candidate, delay)[40:], transmitted[40:])
        for candidate in rotated
        for delay in range(-20, 20)
    )


@pytest.mark.parametrize(
    ("name", "snr_db", "rotation_count"),
    [("bpsk", 15, 2), ("QPSK", 18, 4), ("8-PSK", 24, 8), ("pam4", 24, 2), ("16qam", 28, 4), ("64qam", 34, 4)],
)
def test_equalize_recovers_each_constellation_with_carrier_offset(rng, name, snr_db, rotation_count):
    transmitted, received = simulate_link(rng, name, snr_db, 8000, offset=0.003)
    assert np.mean(np.abs(get_points(name)) ** 2) == pytest.approx(1)
    trained, blind = widrow.equalize(received, name, transmitted[:300]), widrow.equalize(received, name)
    assert compute_symbol_error_rate(trained.symbols, transmitted) < 1e-3
    assert compute_blind_symbol_error_rate(blind.symbols, transmitted, rotation_count) < 1e-3
    assert trained.locked
    assert blind.locked
    assert blind.frequency_offset == pytest.approx(0.003, abs=2e-4)
    assert "rotation are unknown" in str(blind)


def test_equalize_approaches_mmse_solution_and_reports_evm(rng):
    transmitted, received = simulate_link(rng, "qpsk", 18, 12_000)
    result, tail = widrow.equalize(received, "qpsk", transmitted[:300]), slice(6000, 11_900)
    rows = np.roll(widrow.lag(received, 31), -16, axis=0)[tail]
    min_mse = np.linalg.lstsq(rows, transmitted[tail])[1][0] / len(rows)
    assert np.mean(np.abs(result.soft - transmitted)[tail] ** 2) < min_mse * 10**0.05
    assert result.evm == pytest.approx(min_mse**0.5, rel=0.05)


def test_decision_feedback_equalizes_channel_with_spectral_notch(rng):
    transmitted, received = simulate_link(rng, "pam4", 26, channel=[1, 0.98])
    assert compute_symbol_error_rate(widrow.equalize(received, "pam4", transmitted[:300]).symbols, transmitted) > 0.01
    result = widrow.equalize(received, "pam4", transmitted[:300], feedback=4)
    assert compute_symbol_error_rate(result.symbols, transmitted) == 0
    assert result.soft.dtype == float


@pytest.mark.parametrize("phase", [0, 1, 2, 3])
def test_fractionally_spaced_equalizer_is_insensitive_to_sampling_phase(rng, phase):
    transmitted = rng.choice(get_points("16qam"), 4000)
    received = signal.upfirdn(signal.firwin(65, 0.14), transmitted, 8)[phase::4]
    received += 0.002 * rng.standard_normal((len(received), 2)) @ [1, 1j]
    assert compute_symbol_error_rate(widrow.equalize(received, "16qam", transmitted[:300], 2).symbols, transmitted) == 0
    assert (
        compute_blind_symbol_error_rate(
            widrow.equalize(received, "16qam", samples_per_symbol=2).symbols, transmitted, 4
        )
        == 0
    )


@pytest.mark.parametrize("custom_points", [[0, 1], [0, 1, 3], [1, 1j, -1, -1j, 3 + 3j, -3 - 3j]])
def test_equalize_accepts_custom_constellation(rng, custom_points):
    transmitted, received = simulate_link(rng, custom_points, 30, channel=[0.2, 1, 0.3])
    assert (
        compute_symbol_error_rate(widrow.equalize(received, custom_points, transmitted[:200]).symbols, transmitted) == 0
    )


@pytest.mark.parametrize("gain", [1e-100, 3e4])
def test_equalize_handles_gain_offset_delay_and_gaps(rng, gain):
    transmitted, received = simulate_link(rng, "16qam", 28)
    received = gain * (np.append(0.04 * rng.standard_normal(3000), received) + 50)
    received[5000:5003] = np.nan
    result = widrow.equalize(received, "16qam", transmitted[:200] * np.sqrt(10))
    assert result.delay == 3001
    assert np.flatnonzero(np.isnan(result.soft)).tolist() == [1999, 2000, 2001]
    assert compute_symbol_error_rate(result.symbols, transmitted) < 0.002


def test_equalize_tracks_time_varying_channel(rng):
    transmitted, received = simulate_link(rng, "qpsk", 25, 30_000, channel=[1 + 0j])
    received += 0.5 * np.roll(transmitted, 1) * np.exp(2j * np.pi * np.arange(30_000) / 40_000)
    result = widrow.equalize(received, "qpsk", transmitted[:300])
    assert compute_symbol_error_rate(result.symbols, transmitted) < 1e-3


@pytest.mark.parametrize("symbol_count", [100, 3000])
@pytest.mark.parametrize("name", ["bpsk", "qpsk", "64qam"])
def test_equalize_reports_no_lock_on_noise(rng, name, symbol_count):
    result = widrow.equalize(rng.standard_normal((symbol_count, 2)) @ [1, 1j], name, rng.choice(get_points(name), 100))
    assert not result.locked
    assert "Not locked" in str(result)
    assert "training symbols were not found" in str(result)
    assert not widrow.equalize(np.zeros(symbol_count, complex), name).locked


@pytest.mark.parametrize("trained", [True, False])
def test_equalizer_output_is_invariant_to_chunking_and_saving(rng, tmp_path, trained):
    transmitted, received = simulate_link(rng, "qpsk", 20, 14_000, offset=0.001)
    received, training = received.astype(np.complex64).repeat(2), transmitted[:300] if trained else None
    unchunked, chunked = (widrow.Equalizer("qpsk", 2, taps=22, feedback=2) for _ in range(2))
    soft, symbols = unchunked.process(received, training)
    soft_chunks = []
    for index, chunk in enumerate(np.split(received, [1, 4, 4, 131, 1001, 9000, 20_001])):
        soft_chunks.append(chunked.process(chunk, None if index else training)[0])
        widrow.save(chunked, tmp_path / "equalizer.json")
        chunked = widrow.load(tmp_path / "equalizer.json")
    np.testing.assert_allclose(np.concatenate(soft_chunks), soft, atol=1e-4)
    assert soft.dtype == np.complex64
    assert unchunked.locked
    aligned = symbols[1100 + unchunked.delay :]
    assert (
        compute_symbol_error_rate(aligned, transmitted[1100:])
        if trained
        else compute_blind_symbol_error_rate(aligned, transmitted[1100:-20], 4)
    ) == 0


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["drop", "rise", "small drop", "fade"])
def test_equalize_decodes_across_level_changes(kind, seed):
    transmitted, received = simulate_link(np.random.default_rng(seed), "16qam", 28, 3000, offset=0.001)
    steps = {"drop": [1, 0.2], "rise": [0.1, 1], "small drop": [1, 0.7]}
    levels = np.repeat(steps[kind], 1500) if kind in steps else 1 + 0.7 * np.sin(np.arange(3000) / 400)
    result = widrow.equalize(levels * received, "16qam", transmitted[:300])
    assert result.locked
    assert compute_symbol_error_rate(result.symbols, transmitted) < 0.005


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["silence", "noise burst", "dropout", "gap", "phase jump"])
def test_equalize_marks_undecodable_symbols_as_nan(kind, seed):
    rng = np.random.default_rng(seed)
    transmitted, received = simulate_link(rng, "16qam", 28, 3000, offset=0.001)
    is_lost = np.arange(3000) >= 1500
    if kind in ("noise burst", "dropout", "gap"):
        is_lost[1540 if kind == "noise burst" else 1800 :] = False
    noise = rng.standard_normal((3000, 2)) @ [1, 1j]
    replacements = {"noise burst": received + noise, "gap": np.nan, "phase jump": received * np.exp(0.8j)}
    result = widrow.equalize(
        np.where(is_lost, replacements.get(kind, 0.02 * noise), received), "16qam", transmitted[:300]
    )
    is_decoded = ~np.isnan(result.symbols)
    assert np.sum(np.abs(result.symbols - transmitted)[is_decoded] > 1e-3) <= 6
    assert is_decoded[~is_lost].mean() > 0.97
    assert f"{np.sum(~is_decoded):,} symbols not decoded" in str(result)
    assert result.locked == (kind not in ("dropout", "phase jump"))


def test_equalize_is_locked_only_if_error_rate_is_low(rng):
    lock_count = 0
    for snr_db in np.arange(14, 19, 0.5):
        transmitted, received = simulate_link(rng, "16qam", snr_db, 2000)
        result = widrow.equalize(received, "16qam", transmitted[:300])
        if result.locked:
            assert np.mean(np.abs(result.symbols - transmitted) > 1e-3) < 0.02
        else:
            assert compute_symbol_error_rate(result.symbols, transmitted) > 0.005
        lock_count += result.locked
    assert 3 <= lock_count <= 7


@pytest.mark.parametrize("seed", range(4))
def test_equalize_reports_ambiguity_of_periodic_preamble(seed):
    rng = np.random.default_rng(seed)
    bits = np.append(np.tile([1, -1], 50), rng.choice([-1, 1], 1500))
    received = signal.lfilter([0.2, 1, 0.4], 1, bits) + 0.05 * rng.standard_normal(1600)
    ambiguous = widrow.equalize(received, "bpsk", bits[:100])
    assert not ambiguous.locked
    assert "ambiguous" in str(ambiguous)
    with_sync_word = widrow.equalize(received, "bpsk", bits[:124])
    assert with_sync_word.locked
    assert compute_symbol_error_rate(with_sync_word.symbols, bits) == 0


@pytest.mark.parametrize("seed", range(3))
def test_equalize_aligns_to_first_of_repeated_frames(seed):
    rng = np.random.default_rng(seed)
    frames = rng.choice([-1, 1], (10, 150))
    frames[:, :24] = frames[0, :24]
    received = signal.lfilter([1, 0.3], 1, frames.ravel()) + 0.05 * rng.standard_normal(1500)
    result = widrow.equalize(received, "bpsk", frames[0, :24])
    assert result.locked
    assert compute_symbol_error_rate(result.symbols, frames.ravel()) == 0


@pytest.mark.parametrize(("name", "frequency"), [("8psk", 0.7), ("qpsk", 1.57), ("bpsk", 3.1)])
def test_unmodulated_tone_does_not_lock(rng, name, frequency):
    tone = np.exp(1j * frequency * np.arange(1000)) + 0.02 * rng.standard_normal((1000, 2)) @ [1, 1j]
    result = widrow.equalize(tone, name)
    assert not result.locked
    assert result.undecoded_count == 1000
    equalizer = widrow.Equalizer(name)
    assert np.isnan(equalizer.process(tone)[1]).all()
    assert not equalizer.locked


def test_equalizer_reacquires_lock_after_channel_change(rng):
    equalizer = widrow.Equalizer("16qam")
    equalizer.process(simulate_link(rng, "16qam", 28, 10_000)[1])
    transmitted, received = simulate_link(rng, "16qam", 28, 24_000, channel=CHANNEL[::-1], offset=0.004)
    symbols = equalizer.process(received)[1]
    assert equalizer.locked
    assert compute_blind_symbol_error_rate(symbols[-3000 + equalizer.delay :], transmitted[-3000:-20], 4) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(100), "qpsk"), "complex"),
        ((np.ones(100), "7qam"), "constellation"),
        ((np.ones(100), [1, 1]), "distinct points"),
        ((np.ones((100, 2)), "bpsk"), r"I \+ 1j"),
        ((np.ones(10), "bpsk"), "at least 64"),
        ((np.ones(100), "bpsk", [0, 1, 1]), "not bits"),
    ],
)
def test_equalize_rejects_invalid_arguments(arguments, message):
    with pytest.raises(widrow.WidrowError, match=message):
        widrow.equalize(*arguments)


def test_equalize_excludes_burst_edges_from_fit(rng):
    transmitted = rng.choice(get_points("pam4"), 4000)
    received = signal.upfirdn(signal.firwin(17, 0.45), transmitted, 2) + 0.001 * rng.standard_normal(8015)
    assert np.std(widrow.equalize(received, "pam4", transmitted[:300], 2).soft[:4000] - transmitted) < 0.01


def test_equalize_accepts_column_or_row_and_reports_offset_in_hertz(rng):
    transmitted, received = simulate_link(rng, "qpsk", 25, 1500, offset=0.004)
    received = np.repeat(received, 2)
    expected = widrow.equalize(received, "qpsk", transmitted[:200], 2)
    column = widrow.equalize(received[:, None], "qpsk", transmitted[:200, None], 2, fs=8000)
    row = widrow.equalize(received[None], "qpsk", transmitted[:200], 2, axis=1)
    np.testing.assert_array_equal(column.soft, expected.soft)
    np.testing.assert_array_equal(row.soft, expected.soft)
    assert expected.frequency_offset == pytest.approx(0.002, rel=0.05)
    assert column.frequency_offset == pytest.approx(16, rel=0.05)
    assert " Hz" in str(column)


def test_frozen_equalizer_keeps_weights_and_tracks_carrier(rng):
    transmitted, received = simulate_link(rng, "qpsk", 25, 10_000, offset=0.002)
    equalizer = widrow.Equalizer("qpsk")
    equalizer.process(received[:1600], transmitted[:200])
    equalizer.frozen, weights = True, equalizer.weights
    assert (
        compute_symbol_error_rate(
            equalizer.process(received[1600:])[1], transmitted[1600 - equalizer.delay : -equalizer.delay]
        )
        == 0
    )
    equalizer.process(rng.permutation(received))
    np.testing.assert_array_equal(equalizer.weights, weights)
    assert not equalizer.locked
