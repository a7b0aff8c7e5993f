"""Migration from format 1, in which release 0.1.0 saved each model's private attributes.

This module imports no estimator. It has its own copy of each memory layout of that release, so the estimators are
free to change. The string keys and column numbers below are those of the files, and must never be renamed.
"""

import hashlib
import json
import math
from typing import Any

import numpy as np

from widrow.io import json_codec
from widrow.model_state import Checkpoint, Fields, ModelState
from widrow.validation import Array

_NETWORK_CLASSES = ("LinearNetwork", "Adaline", "Madaline", "InvarianceNetwork")
_NETWORK_PARAMS = {
    *("solver", "rank", "learning_rate", "momentum", "epochs", "shuffle", "fit_intercept", "record_errors"),
    *("hidden", "rule", "gate", "attempts", "shape", "slabs", "rotations", "random_state"),
}
_BATCH_OPTIONS = ("fs", "hum", "taps", "delay", "memory", "method", "live")
_FILTER_SETTINGS = {  # in the order in which each constructor set them
    "LMS": ("mu", "momentum", "leak"),
    "NLMS": ("mu", "eps", "leak", "safeguards"),
    "RLS": ("forgetting", "delta", "safeguards"),
    "LatticeRLS": ("forgetting", "delta", "safeguards"),
    "ProportionateNLMS": ("mu", "proportion", "eps", "safeguards"),
    "AffineProjection": ("mu", "order", "eps", "safeguards"),
    "GNGD": ("mu", "eps", "rho", "safeguards"),
    "Kalman": ("drift", "noise", "uncertainty", "safeguards"),
    "FrequencyDomainLMS": ("normalize", "mu", "block"),
    "FrequencyDomainKalman": ("memory", "block"),
}


def migrate_state(class_name: str, state: Fields) -> tuple[str, ModelState]:
    """Convert the `state` of a format 1 file. Except for a canceller, it also gives the checkpoint of layout 1."""
    match class_name:
        case "Bank":
            members = [migrate_state(*member) for member in state["filters"]]
            return class_name, ModelState({"filters": members, "threads": state["threads"]}, {})
        case "Calibration":
            params = {name: state.pop(name) for name in ("sensor", "norm")}
            return class_name, ModelState(params, state | {"axes": None, "units": None})
        case "Calibrator":
            return class_name, _migrate_calibrator(state)
        case "Canceller":
            return class_name, _migrate_canceller(state)
        case "Equalizer":
            return class_name, _migrate_equalizer(state)
        case _ if class_name in _NETWORK_CLASSES:
            return class_name, _migrate_network(state)
    return class_name, _migrate_filter(state)


def compute_batch_key(inputs: list[Any], options: Fields, sample_format: str | None) -> str | None:
    """Return the key that release 0.1.0 wrote for a recording in a batch, or None if it lacked one of `options`.

    The option `method` is None, or a filter's class name and parameters.
    """
    if any(value not in (None, False) for name, value in options.items() if name not in _BATCH_OPTIONS):
        return None
    options = {name: options.get(name) for name in _BATCH_OPTIONS}
    if options["method"]:
        class_name, params = options["method"]
        state = {"_delays": np.arange(params["taps"], dtype=np.int64), "_has_bias": False, "_record_every": 0}
        state |= {"_first_weights": None, "_weights": None, "_bias": np.zeros(())}
        state |= {"_settings": {name: params[name] for name in _FILTER_SETTINGS[class_name]}, "running": None}
        options["method"] = class_name, state
    return hashlib.sha256(json.dumps(json_codec.encode_value([*inputs, options, sample_format])).encode()).hexdigest()


def _split_scalars(record: Fields) -> list[Any]:
    """Return the scalars of a kernel's record as one list, followed by its arrays."""
    arrays = [value for value in record.values() if isinstance(value, np.ndarray)]
    return [[value for value in record.values() if not isinstance(value, np.ndarray)], *arrays]


# Networks and calibrators.


def _migrate_network(state: Fields) -> ModelState:
    params = {name: state.pop(name) for name in _NETWORK_PARAMS & state.keys()}
    if summary := state.pop("_summary_", None):
        names = {"targets": "projected_targets", "weight": "total_weight", "rounding": "rank_tolerance"}
        state["sufficient_statistics"] = {names.get(name, name): value for name, value in summary.items()}
        state["sufficient_statistics"]["row_count"] = round(summary["weight"])  # exact without sample weights
    if progress := state.pop("_progress_", None):
        del progress["parameters"]
        names = {"mean": "input_mean", "deviation": "input_std", "weight": "total_weight", "rows": "row_count"}
        state["training_progress"] = {names.get(name, name): value for name, value in progress.items()}
    return ModelState(params, state)


def _migrate_calibrator(state: Fields) -> ModelState:
    fitted_state = {"frozen": bool(state["frozen"]), "poses": state["_poses"], "matrix": None}
    fitted_state |= {"axes": None, "limits": np.array([[np.inf] * 3, [-np.inf] * 3])}
    if len(affine := state["_affine"]):
        fitted_state["matrix"] = state["norm"] * state["_scale"] * affine[:, :3]
        fitted_state["offset"] = state["_origin"] - np.linalg.solve(affine[:, :3], affine[:, 3]) / state["_scale"]
        fitted_state["count"] = int(state["_numbers"][0])
    names = ("_seen", "_next_try", "_scale", "_pending", "_shakes", "_affine", "_origin", "_numbers", "_visits")
    checkpoint = Checkpoint("calibrator/1", [state[name] for name in names])
    return ModelState({name: state[name] for name in ("sensor", "fs", "norm")}, fitted_state, checkpoint)


# Filters.


def _migrate_filter(state: Fields) -> ModelState:
    delays, has_bias, running = state["_delays"], state["_has_bias"], state["running"]
    is_consecutive = np.array_equal(delays, np.arange(len(delays)))
    params = ({"taps": len(delays)} if is_consecutive else {"delays": delays.tolist()}) | state["_settings"]
    params |= {"bias": has_bias, "weights": state["_first_weights"], "record_every": state["_record_every"] or None}
    if not running:
        return ModelState(params, {"weights": state["_weights"], "bias": state["_bias"], "sample_count": None})
    inputs, outputs, dtype, spaces = running["inputs"], running["outputs"], running["dtype"], running["spaces"]
    history, weight_count = spaces[0]["history"], len(spaces[0]["weights"])
    samples = history.T.reshape(-1, math.prod(inputs))
    order = _compute_weight_order(delays, samples.shape[1], has_bias, len(history), weight_count)
    # Only the least-squares rules have `forgetting`, and of those only the lattice has `recent`.
    is_lattice = "recent" in spaces[0]
    weights = np.stack([_convert_lattice(space) if is_lattice else space["weights"] for space in spaces], axis=-1)
    biases = [space["weights"][-1] * space["bias_input"] if has_bias else 0 for space in spaces]
    fitted_state = {
        "weights": weights[order].reshape(len(delays), *inputs, *outputs).astype(dtype),
        "bias": np.array(biases, dtype).reshape(outputs),
        "sample_count": spaces[0]["count"],
        "recent_input": samples[len(samples) - delays.max() :].reshape(delays.max(), *inputs),
    }
    if params["record_every"]:
        snapshots = np.concatenate([np.zeros((0, *weights.shape)), *running["snapshots"]]).astype(dtype)
        fitted_state["recorded_weights"] = snapshots[:, order].reshape(-1, len(delays), *inputs, *outputs)
        fitted_state["recorded_bias"] = (snapshots[:, -1] * has_bias).reshape(-1, *outputs)
    if "forgetting" in spaces[0] and not is_lattice:
        order = np.append(order, weight_count - 1) if has_bias else order.ravel()
        fitted_state["inverse_correlation"] = np.array([_unpack_tiles(space["extra"], order) for space in spaces])
    return ModelState(params, fitted_state, Checkpoint("filter/1", [_split_scalars(space) for space in spaces]))


def _compute_weight_order(delays: Array, channel_count: int, has_bias: bool, plane_count: int, size: int) -> Array:
    """Return the position of each weight, of shape (delays, channels).

    Consecutive delays form a run, oldest first. Either the channels are interleaved and the runs are packed, or each
    channel has its own runs, each padded to a multiple of 32.
    """
    oldest_first = np.argsort(-delays)
    order = np.empty((len(delays), channel_count), np.int64)
    if plane_count == 1 and size == order.size + has_bias:
        order[oldest_first] = np.arange(order.size).reshape(order.shape)
        return order
    run_starts = np.flatnonzero(np.diff(delays[oldest_first], prepend=-1) != -1)
    run_lengths = np.diff(run_starts, append=len(delays))
    padded_lengths = -(-run_lengths // 32) * 32
    positions = np.arange(len(delays)) + np.repeat(padded_lengths.cumsum() - padded_lengths - run_starts, run_lengths)
    order[oldest_first] = positions[:, np.newaxis] + padded_lengths.sum() * np.arange(channel_count)
    return order


def _unpack_tiles(extra: Array, order: Array) -> Array:
    """Return the inverse correlation matrix from 8 scalars, 5 vectors and the lower triangle in 4 x 4 tiles."""
    size = -(-len(order) // 4) * 4
    scale, pending_downdate = extra[:2].real
    gain, tiles = extra[8:][order], extra[8 + 5 * size :].reshape(-1, 4, 4)
    matrix = np.zeros((size // 4, size // 4, 4, 4), extra.dtype)
    tile_rows, tile_columns = np.tril_indices(size // 4)
    matrix[tile_columns, tile_rows] = tiles.conj().swapaxes(1, 2)
    matrix[tile_rows, tile_columns] = tiles
    matrix = matrix.swapaxes(1, 2).reshape(size, size)[np.ix_(order, order)]
    return np.asarray(scale * (matrix - pending_downdate * np.outer(gain.conj(), gain)))


def _convert_lattice(space: Fields) -> Array:
    """Return a lattice's weights, oldest delay first, by the order recursion of its two predictors."""
    size, vectors = len(space["weights"]), space["extra"].reshape(16, -1)
    initial_weights, ladder, _, backward_errors, forward_reflections, backward_reflections = vectors[:6]
    weights = initial_weights[:size][::-1].copy()
    forward, backward, gain = np.zeros((3, size + 1), vectors.dtype)
    forward[0] = backward[0] = 1
    for stage in range(size):
        weights += ladder[stage] * backward[:size]
        delayed = np.roll(backward + gain * backward_errors[stage], 1)
        gain += vectors[11, stage] * backward
        forward, backward = (
            forward + forward_reflections[stage] * delayed,
            delayed + backward_reflections[stage] * forward,
        )
    return np.asarray(weights[::-1])


# Equalisers.


def _migrate_equalizer(state: Fields) -> ModelState:
    loop, history, span, processed_count = state["_loop"], state["_history"], state["_span"], state["_done"]
    params = {name: state[name] for name in ("samples_per_symbol", "fs", "feedback")}
    params |= {"constellation": state["_given"], "taps": min(state["taps"], 1024)}
    training_start = processed_count - state["delay"] - history["first_known"]
    training = history["known"][max(training_start, 0) :]
    if training_start < 0 and len(training):
        training = np.append(np.full(-training_start, np.nan, np.complex64), training)
    fitted_state = {
        "input_offset": complex(loop["centre"]),
        "input_gain": float(loop["gain"]),
        "weights": loop["weights"][:, :span].T.ravel()[::-1],
        "feedback_weights": loop["feedback"],
        "bias": complex(loop["bias"][0]),
        "carrier_phase": float(loop["numbers"][0]),
        "carrier_frequency": float(loop["numbers"][1]),
        "recent_decisions": loop["decided"],
        "delay": int(state["delay"]),
        **{name: bool(state[name]) for name in ("locked", "trained", "frozen")},
        "recent_input": history["samples"][(processed_count - span + 1 - history["first"]) * history["rate"] :],
        "training": training,
    }
    loop_names = ("centre", "gain", "weights", "slopes", "feedback", "bias", "numbers", "decided")
    checkpoint = [
        [state[name] for name in ("_done", "_opened", "_review", "_failures", "_judged", "_missed")],
        [history[name] for name in ("samples", "first", "known", "first_known")],
        [loop[name] for name in loop_names],
        state["_opening"] and [state["_opening"][name] for name in loop_names],
    ]
    return ModelState(params, fitted_state, Checkpoint("equalizer/1", checkpoint))


# Cancellers.


def _migrate_canceller(state: Fields) -> ModelState:
    mains, engine, (channel_count, reference_count, is_complex) = state["mains"], state["engine"], state["layout"]
    params = state["choices"] | {"hum": "auto" if len(mains) > 1 else next(iter(mains), None)}
    channels = []
    if state["echo"]:
        channels = [_convert_echo_channel(records, params["fs"], params["taps"]) for records in engine["rooms"]]
    elif engine:
        channels = _convert_tracker_channels(engine)
    fitted_state = {
        "channel_count": channel_count,
        "reference_count": reference_count,
        "is_complex": is_complex,
        "frozen": state["frozen"],
        "pending_output": state["waiting"],
        "channels": channels,
        "hum": [_convert_hum(hum) for hum in state["hums"]],
    }
    return ModelState(params, fitted_state)


def _convert_tracker_channels(tracker: Fields) -> list[Fields]:
    tracks, tap_widths = tracker["tracks"], np.diff(tracker["plan"]["edges"])
    channels = []
    for channel, (count, delay, _, _, log_innovation_power, learned_count, _) in enumerate(tracks["numbers"]):
        energies, statistics = tracks["energies"][channel], tracks["statistics"][channel]
        origins, offsets, powers = statistics[:, 0], statistics[:, 0] + statistics[:, 3], statistics[:, 6].real
        mixture = tracks["weights"][channel, -1, : len(energies) * len(tap_widths)].reshape(len(energies), -1)
        length = tracks["raw"].shape[2] // 2  # a ring buffer, newest first, stored twice
        if tap_widths.sum() > length:
            raise ValueError("the taps reach past the delay line")
        newest = length - 1 - int(count) % length
        newest_first = tracks["raw"][channel, :-1, newest : newest + int(delay) + tap_widths.sum() + 8]
        fields = {
            "sample_count": int(count),
            "impulse_response": np.repeat(mixture / tap_widths, tap_widths, axis=1).T,
            "delay": int(delay),
            "clock_drift": 0.0,
            "primary_offset": offsets[-1].item(),
            "reference_offsets": offsets[:-1],
            "primary_power": float(powers[-1]),
            "reference_powers": powers[:-1],
            "noise_ar": tracks["whitener"][channel],
            "innovation_power": math.exp(log_innovation_power) if learned_count else 0.0,
            "interference_energies": energies,
            "recent_reference": newest_first.T[::-1] + origins[:-1],
            "pending_residual": np.zeros(0),
        }
        channels.append(fields)
    return channels


def _convert_hum(hum: Fields) -> Fields:
    phase = hum["phase"] + 2 * np.pi * hum["frequency"] / hum["fs"] * hum["count"]
    channels = _convert_tracker_channels(hum["tracker"])
    weights = np.array([fields["impulse_response"].reshape(-1, 2) for fields in channels])
    return {
        "frequency": hum["frequency"],
        "harmonics": hum["orders"],
        "amplitudes": (weights[..., 0] - 1j * weights[..., 1]) * np.exp(1j * hum["orders"] * phase),
        "energies": np.array([fields["interference_energies"].reshape(-1, 2).sum(axis=1) for fields in channels]),
    }


def _convert_echo_channel(records: list[Fields], fs: float, tap_count: int | None) -> Fields:
    header, microphone, *references, main_filter, _ = records
    block, filled, emphasis = len(header["waiting"]), header["filled"], 0.6 ** (16_000 / fs)
    microphone_scale = microphone["scale"] or math.inf
    parts = main_filter["weights"].astype(float).reshape(len(references), -1, 2, block)
    scales, delays = (np.array([reference[name] for reference in references]) for name in ("scale", "delay"))
    spectra = (parts[:, :, 0] + 1j * parts[:, :, 1]) * scales[:, None, None] / microphone_scale

    frequencies = _compute_bin_frequencies(block)
    in_order = (spectra * np.exp(1j * frequencies * main_filter["timing"]))[..., np.argsort(frequencies % (2 * np.pi))]
    partitions = (np.fft.fft(in_order) * np.exp(-0.5j * np.pi * np.arange(block) / block)).real / block
    taps = partitions.reshape(len(references), -1)[:, :tap_count]
    if not 0 <= delays.min() <= delays.max() < len(microphone["line"]):
        raise ValueError("a delay reaches past the delay line")
    first, last = int(delays.min()), int(delays.max())
    columns = [np.pad(row, (delay - first, last - delay)) for row, delay in zip(taps, delays, strict=True)]

    history_length = last + taps.shape[1] + block
    recent = [_convert_echo_line(reference, header, emphasis)[-history_length:] for reference in references]
    residual = header["waiting"][:filled].copy()
    for samples, reference, column in zip(recent, references, columns, strict=True):
        centered = samples[: len(samples) - first] - reference["offset"]
        residual -= np.convolve(centered[-(filled + len(column)) :], column, "valid")[1:]

    powers = np.array([reference["power"] for reference in references], float)
    powers /= np.abs(1 - emphasis * np.exp(1j * frequencies)) ** 2
    energies = ((np.abs(spectra) ** 2).sum(axis=1) * powers).sum(axis=1) / (2 * block)
    return {
        "sample_count": header["time"] * block + filled,
        "impulse_response": np.column_stack(columns),
        "delay": first,
        "clock_drift": header["drift"] / block,
        "primary_offset": microphone["offset"],
        "reference_offsets": np.array([reference["offset"] for reference in references]),
        "primary_power": microphone["peak"] ** 2,
        "reference_powers": np.array([reference["peak"] for reference in references]) ** 2,
        "noise_ar": np.array([1, -emphasis]),
        "innovation_power": header["left_level"] / block / microphone_scale**2,
        "interference_energies": energies / np.where(scales, scales, 1) ** 2,
        "recent_reference": np.column_stack(recent),
        "pending_residual": np.concatenate([header["waiting"][filled:], residual]),
    }


def _compute_bin_frequencies(bin_count: int) -> Array:
    """Return the frequency of each bin, in radians per sample, in the order of that release's FFT."""
    angles = np.array([np.pi / 2])
    while len(angles) < bin_count:
        angles = (angles[:, np.newaxis] / 2 + [0, np.pi]).ravel()
    angles = angles.reshape(-1, 8, 2).swapaxes(1, 2).ravel()
    return np.where(angles > np.pi, angles - 2 * np.pi, angles)


def _convert_echo_line(signal: Fields, header: Fields, emphasis: float) -> Array:
    """Return a signal's stored samples in its own units, with the scaling and the pre-emphasis undone."""
    line = np.roll(signal["line"], -(header["time"] + 1) * len(header["waiting"]))
    inverse_filter = emphasis ** np.arange(min(math.ceil(math.log(1e-9, emphasis)), len(line)))
    samples = np.convolve(line, inverse_filter)[: len(line)] / (signal["scale"] or math.inf) + signal["offset"]
    incomplete_block = signal["raw"][: header["filled"]]
    return np.concatenate([samples, np.where(np.isfinite(incomplete_block), incomplete_block, signal["offset"])])
