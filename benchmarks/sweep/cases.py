"""The benchmark cases: a name, an input factory, a small and a large size, widrow's call, and its baseline.

No widrow submodule or competitor library may be imported until a case runs, or first-call times would be too low.
"""

import copy
import importlib
import io
import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scenarios
from case import Baseline, BenchmarkCase, Call, make_competitor, make_proxy, make_wrapped_call

import widrow


class LazyBaselines:
    """Imports `baselines` on first use. A lazy module would be loaded by any code that scans `sys.modules`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("baselines"), name)


baselines = LazyBaselines()
MU = 1e-4
SMALL_SIZE = 1013  # samples
CHUNK_SIZE = 147  # samples or rows
TRAINING_SYMBOL_COUNT = 311
MAX_C_OPERATION_COUNT = 2 * 10**8  # limits the input size of a C baseline
MIN_C_SAMPLE_COUNT = 3001


def call_in_chunks(call: Call, chunk_size: int, *signals: np.ndarray) -> None:
    for start in range(0, len(signals[0]), chunk_size):
        call(*(signal[start : start + chunk_size] for signal in signals))


def make_c_baseline(name: str, taps: int, make_baseline: Call = make_competitor) -> Baseline:
    operations_per_sample = taps**2 if name == "RLS" else taps
    max_size = max(MAX_C_OPERATION_COUNT // operations_per_sample, MIN_C_SAMPLE_COUNT)
    return make_baseline(f"{name} in C", lambda x, d: baselines.run_c_filter(name, taps, x, d), max_size)


def compute_custom_gain(error: float, energy: float, mu: float) -> float:
    return mu * error / (1 + energy)


def make_filter_cases(
    name: str, options: dict[str, Any], taps: int, large_size: int, c_filter_name: str, padasip_name: str
) -> list[BenchmarkCase]:
    """Return cases for `adapt` (in one call and in chunks) and `update`.

    `c_filter_name` is the textbook C filter that performs the same amount of computation or less.
    """

    def make_filter(tap_count: int = taps) -> Any:
        return getattr(widrow, name)(tap_count, **options)

    def run_updates(x: np.ndarray, d: np.ndarray) -> None:
        list(map(make_filter(13).update, x.tolist(), d.tolist(), strict=True))

    if c_filter_name or not padasip_name:
        adapt_baseline = make_c_baseline(
            c_filter_name or "NLMS", taps, make_competitor if c_filter_name else make_proxy
        )
    else:
        adapt_baseline = make_competitor(
            "padasip", lambda x, d: baselines.run_padasip_batch(padasip_name, taps, x, d), 2003
        )
    make_baseline, padasip_update_name = (make_competitor, padasip_name) if padasip_name else (make_proxy, "NLMS")
    update_baseline = make_baseline(
        f"padasip's {padasip_update_name}",
        lambda x, d: baselines.run_padasip_updates(padasip_update_name, 13, x, d),
        5003,
    )
    single_call_baseline = make_wrapped_call("one call", lambda x, d: make_filter().adapt(x, d))
    cases = [
        BenchmarkCase(
            f"{name}.adapt",
            scenarios.simulate_fir_path,
            (SMALL_SIZE, large_size),
            single_call_baseline.call,
            adapt_baseline,
        ),
        BenchmarkCase(f"{name}.update", scenarios.simulate_fir_path, (101, 300_007), run_updates, update_baseline),
    ]
    if name in ("NLMS", "RLS", *BLOCK_FILTER_NAMES):  # the others use NLMS's code path for short chunks
        cases += [
            BenchmarkCase(
                f"{name}.adapt chunks",
                scenarios.simulate_fir_path,
                (SMALL_SIZE, large_size // 3 | 1),
                lambda *signals: call_in_chunks(make_filter().adapt, CHUNK_SIZE, *signals),
                single_call_baseline,
            )
        ]
    return cases


def make_bank() -> Any:
    return widrow.Bank([widrow.NLMS(23)] * 19)


def make_fir_input_factory(taps: int) -> Call:
    return lambda sample_count: (scenarios.generate_noise(taps), scenarios.generate_noise(sample_count))


def make_comparison_filters() -> list[Any]:
    return [widrow.NLMS(101), widrow.NLMS(101, 0.1), widrow.RLS(11)]


def run_equalizer(received: np.ndarray, transmitted: np.ndarray, chunk_size: int | None = None) -> None:
    equalizer = widrow.Equalizer("qpsk")
    equalizer.process(received[:0], transmitted[:TRAINING_SYMBOL_COUNT])
    call_in_chunks(equalizer.process, chunk_size or len(received), received)


def fit_half_networks(x: np.ndarray, y: np.ndarray) -> list[Any]:
    return [widrow.LinearNetwork().fit(x[offset::2], y[offset::2]) for offset in (0, 1)]


def render_plot(*arguments: Any) -> None:
    from matplotlib import pyplot

    figure = widrow.plot(*arguments)
    figure.savefig(io.BytesIO(), format="png")
    pyplot.close(figure)


def make_plot_case(
    name: str, build: Call, make_signals: Call, sizes: tuple[int, ...], panel_count: int
) -> BenchmarkCase:
    """Return a case for plotting and rendering, compared with `panel_count` panels of one line each."""
    baseline = make_proxy("line plots", lambda subject: baselines.plot_lines(2003, panel_count))
    return BenchmarkCase(
        f"plot {name}", scenarios.make_result_factory(build, make_signals), sizes, render_plot, baseline
    )


def adapt_filter(adaptive_filter: Any, *signals: np.ndarray) -> Any:
    adaptive_filter.adapt(*signals)
    return adaptive_filter


def make_serialization_cases(name: str, make_model: Call, sizes: tuple[int, int]) -> list[BenchmarkCase]:
    def make_inputs(size: int) -> tuple[Any, ...]:
        return scenarios.save_model(make_model(size))

    dump_baseline = make_wrapped_call(
        "json.dumps", lambda _, json_data: Path("baseline.json").write_text(json.dumps(json_data))
    )
    parse_baseline = make_wrapped_call("json.loads", lambda: json.loads(Path("model.json").read_text()))
    return [
        BenchmarkCase(
            f"save {name}", make_inputs, sizes, lambda model, _: widrow.save(model, "out.json"), dump_baseline
        ),
        BenchmarkCase(
            f"load {name}", lambda size: make_inputs(size)[:0], sizes, lambda: widrow.load("model.json"), parse_baseline
        ),
    ]


def remove_existing_files(name: str) -> str:
    """Delete files with the stem of `name`, and return `name`. Overwriting would add a disk flush to the time."""
    for path in Path().glob(f"{Path(name).stem}.*"):
        path.unlink()
    return name


class FileFormat(NamedTuple):
    suffix: str
    module: str  # of widrow.io
    library: str
    make_recording: Call
    read_size: int
    write_size: int | None  # None if it is only read


def make_format_cases(
    suffix: str, _: str, library: str, make_recording: Call, read_size: int, write_size: int | None
) -> list[BenchmarkCase]:
    def write_input_file(sample_count: int) -> tuple[str]:
        (widrow.write if write_size else baselines.write_file)(f"in.{suffix}", make_recording(sample_count))
        return (f"in.{suffix}",)

    read_baseline = make_competitor(library, lambda name: baselines.read_file(name))
    write_baseline = make_competitor(
        library, lambda recording: baselines.write_file(remove_existing_files(f"baseline.{suffix}"), recording)
    )
    cases = [
        BenchmarkCase(
            f"read {suffix}", write_input_file, (SMALL_SIZE, read_size), lambda name: widrow.read(name), read_baseline
        )
    ]
    if write_size:
        sizes = SMALL_SIZE, write_size
        cases += [
            BenchmarkCase(
                f"write {suffix}",
                lambda sample_count: (make_recording(sample_count),),
                sizes,
                lambda recording: widrow.write(remove_existing_files(f"out.{suffix}"), recording),
                write_baseline,
            )
        ]
    return cases


def run_command(arguments: str, name: str = "") -> None:
    from widrow.cli import main

    if status := main(arguments.format(name).split()):
        raise RuntimeError(f"widrow {arguments} exited with status {status}")


def make_command_case(
    name: str, make_inputs: Call, sizes: tuple[int, ...], arguments: str, run_task: Call
) -> BenchmarkCase:
    """Return a case comparing a command with read, `run_task` (input channels to output channels) and write."""

    def run_with_library(file: str) -> None:
        recording = widrow.read(file)
        widrow.write(
            "baseline" + Path(file).suffix, widrow.Recording(np.column_stack(run_task(*recording.data.T)), recording.fs)
        )

    command_line = f"{name.split()[0]} {{0}} {arguments} -o out-{{0}} --force"
    return BenchmarkCase(
        f"widrow {name}",
        make_inputs,
        sizes,
        partial(run_command, command_line),
        make_wrapped_call("read, task, write", run_with_library),
    )


def write_table_and_model(row_count: int) -> tuple[str]:
    (name,) = scenarios.make_file_factory("in.csv", scenarios.make_regression_data)(row_count)
    run_command("train {} --target c62 -o model.json --force", name)
    return (name,)


def get_attributes(result: Any, *names: str) -> list[np.ndarray]:
    return [getattr(result, name) for name in names]


def split_iq(*signals: np.ndarray) -> list[np.ndarray]:
    """Return the I and Q components of each signal, scaled to within full scale."""
    return [part / 4 for signal in signals for part in (signal.real, signal.imag)]


BLOCK_FILTER_NAMES = ("BlockLMS", "FrequencyDomainLMS", "FrequencyDomainKalman")
make_stereo_recording = partial(scenarios.make_recording, channels=2, fs=scenarios.AUDIO_FS)

# fmt: off
FILTERS = [  # class name, options, taps, large_size, c_filter_name, padasip_name
    ("LMS",                   {"mu": MU},                               307,  5_000_011, "NLMS", "LMS"),
    ("NLMS",                  {},                                       307,  5_000_011, "NLMS", "NLMS"),
    ("GNGD",                  {},                                       307,  3_000_017, "",     "GNGD"),
    ("VariableStepLMS",       {"mu": MU, "rho": 1e-10},                 307,  3_000_017, "",     "VSLMS_Mathews"),
    ("SetMembershipNLMS",     {"bound": 0.1},                           307,  4_000_037, "NLMS", ""),
    ("CustomLMS",             {"gain": compute_custom_gain, "mu": 0.5}, 307,  4_000_037, "NLMS", ""),
    ("BlockLMS",              {"mu": MU},                               307,  5_000_011, "NLMS", ""),
    ("ProportionateNLMS",     {},                                       307,  1_500_007, "",     ""),
    ("AffineProjection",      {},                                       307,    500_009, "",     "AP"),
    ("FilteredXLMS",          {"secondary": [0, 1, 0.5]},               307,  1_200_007, "",     ""),
    ("RLS",                   {},                                       29,     900_001, "RLS",  "RLS"),
    ("LatticeRLS",            {},                                       29,   1_500_007, "RLS",  ""),
    ("Kalman",                {},                                       29,     700_001, "RLS",  ""),
    ("Volterra",              {"spread": 0},                            9,      500_009, "",     ""),
    ("KernelRLS",             {"features": 20},                         9,      500_009, "",     ""),
    ("FrequencyDomainLMS",    {},                                       3001, 6_000_011, "NLMS", ""),
    ("FrequencyDomainKalman", {},                                       3001, 4_000_037, "NLMS", ""),
]

FORMATS = [
    FileFormat("csv",        "tables",    "pandas",    scenarios.make_recording,    100_003,   40_009),
    FileFormat("wav",        "audio",     "soundfile", make_stereo_recording,       9_000_011, 9_000_011),
    FileFormat("flac",       "audio",     "soundfile", make_stereo_recording,       3_000_017, 2_000_003),
    FileFormat("ogg",        "audio",     "soundfile", make_stereo_recording,       500_009,   None),
    FileFormat("edf",        "edf",       "edfio",     scenarios.make_recording,    3_000_017, 2_000_003),
    FileFormat("bdf",        "edf",       "edfio",     scenarios.make_recording,    2_000_003, 1_000_003),
    FileFormat("mat",        "matlab",    "scipy.io",  scenarios.make_recording,    3_000_017, 2_000_003),
    FileFormat("npy",        "npy",       "numpy",     scenarios.make_recording,    4_000_037, 4_000_037),
    FileFormat("npz",        "npy",       "numpy",     scenarios.make_recording,    3_000_017, 3_000_017),
    FileFormat("hea",        "physionet", "wfdb",      scenarios.make_recording,    2_000_003, 500_009),
    FileFormat("sigmf-meta", "iq",        "numpy",     scenarios.make_iq_recording, 5_000_011, 5_000_011),
    FileFormat("cs16",       "iq",        "numpy",     scenarios.make_iq_recording, 5_000_011, 5_000_011),
]
# fmt: on

CASES = [
    *(case for row in FILTERS for case in make_filter_cases(*row)),
    BenchmarkCase(
        "NLMS.apply short",
        make_fir_input_factory(37),
        (SMALL_SIZE, 12_000_017),
        lambda weights, x: widrow.NLMS(37, weights=weights).apply(x),
        make_competitor("lfilter", lambda weights, x: baselines.apply_fir(weights, x)),
    ),
    BenchmarkCase(
        "NLMS.apply long",
        make_fir_input_factory(1501),
        (3001, 3_000_017),
        lambda weights, x: widrow.NLMS(1501, weights=weights).apply(x),
        make_competitor("oaconvolve", lambda weights, x: baselines.apply_fir(weights, x)),
    ),
    BenchmarkCase(
        "Bank.adapt",
        scenarios.simulate_multichannel_path,
        (SMALL_SIZE, 600_011),
        lambda x, d: make_bank().adapt(x, d),
        make_competitor(
            "NLMS in C",
            lambda x, d: [
                baselines.run_c_filter("NLMS", 23, *signals) for signals in zip(x.T, d.T.copy(), strict=True)
            ],
        ),
    ),
    BenchmarkCase(
        "Bank.update",
        scenarios.simulate_multichannel_path,
        (101, 1009),
        lambda x, d: list(map(make_bank().update, x, d, strict=True)),
        make_wrapped_call(
            "each filter",
            lambda x, d: [
                list(map(widrow.NLMS(23).update, x[:, column], d[:, column], strict=True)) for column in range(19)
            ],
        ),
    ),
    BenchmarkCase(
        "Bank.apply",
        scenarios.make_model_factory(
            lambda x, d: adapt_filter(make_bank(), x, d), scenarios.simulate_multichannel_path
        ),
        (SMALL_SIZE, 600_011),
        lambda filter_bank, x: filter_bank.apply(x),
        make_competitor(
            "lfilter", lambda filter_bank, x: list(map(baselines.apply_fir, filter_bank.weights.T, x.T, strict=True))
        ),
    ),
    BenchmarkCase(
        "lag",
        scenarios.simulate_fir_path,
        (SMALL_SIZE, 1_200_007),
        lambda x, _: widrow.lag(x, 23),
        make_competitor("toeplitz", lambda x, _: baselines.make_lag_matrix(x, 23)),
    ),
    BenchmarkCase(
        "max_step",
        scenarios.simulate_fir_path,
        (SMALL_SIZE, 5_000_011),
        lambda x, _: widrow.max_step(x, 37),
        make_competitor("uniform_filter1d", lambda x, _: baselines.compute_max_energy(x, 37)),
    ),
    BenchmarkCase(
        "eigenvalue_spread",
        scenarios.simulate_fir_path,
        (SMALL_SIZE, 50_021),
        lambda x, _: widrow.eigenvalue_spread(x, 151),
        make_competitor("numpy", lambda x, _: baselines.compute_eigenvalues(x, 151)),
    ),
    BenchmarkCase(
        "learning_curve",
        scenarios.simulate_fir_path,
        (SMALL_SIZE, 100_003),
        lambda x, d: widrow.learning_curve(widrow.NLMS(37), x, d),
        make_proxy("200 runs", lambda x, d: [widrow.NLMS(37).adapt(x, d) for _ in range(200)], 20_011),
    ),
    BenchmarkCase(
        "compare",
        scenarios.simulate_fir_path,
        (SMALL_SIZE, 2_000_003),
        lambda x, d: widrow.compare(make_comparison_filters(), x, d),
        make_wrapped_call(
            "adapt", lambda x, d: [adaptive_filter.adapt(x, d) for adaptive_filter in make_comparison_filters()]
        ),
    ),
    BenchmarkCase(
        "cancel",
        scenarios.simulate_fir_path,
        (SMALL_SIZE, 200_003),
        lambda x, d: widrow.cancel(d, x, fs=scenarios.FS),
        make_proxy("lstsq, 32 taps", lambda x, d: baselines.compute_wiener_error(x, d, 32), 100_003),
    ),
    BenchmarkCase(
        "cancel hum",
        scenarios.simulate_hum,
        (3001, 50_021),
        lambda x: widrow.cancel(x, hum=50, fs=scenarios.FS),
        make_proxy("iirnotch", lambda x: baselines.apply_notch_filters(x, scenarios.FS)),
    ),
    BenchmarkCase(
        "cancel echo",
        scenarios.simulate_echo,
        (9001, 600_011),
        lambda x, d: widrow.cancel(d, x, fs=scenarios.AUDIO_FS),
        make_proxy("SpeexDSP", lambda x, d: baselines.cancel_with_speex(d, x)),
    ),
    BenchmarkCase(
        "cancel method",
        scenarios.simulate_fir_path,
        (SMALL_SIZE, 4_000_037),
        lambda x, d: widrow.cancel(d, x, method=widrow.NLMS(307)),
        make_wrapped_call("adapt", lambda x, d: widrow.NLMS(307).adapt(x, d)),
    ),
    BenchmarkCase(
        "cancel live",
        scenarios.simulate_fir_path,
        (SMALL_SIZE, 250_007),
        lambda x, d: widrow.cancel(d, x, fs=scenarios.FS, live=True),
        make_wrapped_call("Canceller", lambda x, d: widrow.Canceller(scenarios.FS).process(d, x)),
    ),
    BenchmarkCase(
        "Canceller.process",
        scenarios.simulate_fir_path,
        (SMALL_SIZE, 250_007),
        lambda x, d: widrow.Canceller(scenarios.FS).process(d, x),
        make_c_baseline("RLS", 29, make_proxy),
    ),
    BenchmarkCase(
        "Canceller.process chunks",
        scenarios.simulate_fir_path,
        (SMALL_SIZE, 200_003),
        lambda x, d: call_in_chunks(widrow.Canceller(scenarios.FS).process, CHUNK_SIZE, d, x),
        make_wrapped_call("one call", lambda x, d: widrow.Canceller(scenarios.FS).process(d, x)),
    ),
    BenchmarkCase(
        "Canceller.process hum",
        scenarios.simulate_hum,
        (SMALL_SIZE, 120_011),
        lambda x: widrow.Canceller(scenarios.FS, hum=50).process(x),
        make_proxy("iirnotch", lambda x: baselines.apply_notch_filters(x, scenarios.FS)),
    ),
    BenchmarkCase(
        "Canceller.process echo",
        scenarios.simulate_echo,
        (9001, 1_400_017),
        lambda x, d: call_in_chunks(widrow.Canceller(scenarios.AUDIO_FS).process, CHUNK_SIZE, d, x),
        make_competitor("SpeexDSP", lambda x, d: baselines.cancel_with_speex(d, x)),
    ),
    BenchmarkCase(
        "predict",
        scenarios.simulate_hum,
        (SMALL_SIZE, 70_001),
        lambda x: widrow.predict(x),
        make_proxy("one RLS in C", lambda x: baselines.run_c_filter("RLS", 64, x[:-1], x[1:])),
    ),
    BenchmarkCase(
        "Prediction.forecast",
        lambda steps: (widrow.predict(*scenarios.simulate_hum(SMALL_SIZE)), steps),
        (13, 1009),
        lambda prediction, steps: prediction.forecast(steps),
        make_competitor("lfilter", lambda _, steps: baselines.simulate_forecast_intervals(np.full(16, 0.05), steps)),
    ),
    BenchmarkCase(
        "enhance",
        scenarios.simulate_hum,
        (SMALL_SIZE, 40_009),
        lambda x: widrow.enhance(x),
        make_proxy("one NLMS in C", lambda x: baselines.run_c_filter("NLMS", 2048, x[:-2], x[2:])),
    ),
    BenchmarkCase(
        "identify",
        scenarios.simulate_fir_path,
        (SMALL_SIZE, 1_700_021),
        lambda x, d: widrow.identify(x, d),
        make_competitor("lstsq, 256 taps", lambda x, d: baselines.compute_wiener_error(x, d, 256), 10_007),
    ),
    BenchmarkCase(
        "identify taps",
        scenarios.simulate_fir_path,
        (SMALL_SIZE, 3_000_017),
        lambda x, d: widrow.identify(x, d, 37),
        make_competitor("lstsq", lambda x, d: baselines.compute_wiener_error(x, d, 37), 100_003),
    ),
    BenchmarkCase(
        "Identification.apply",
        scenarios.make_model_factory(lambda x, d: widrow.identify(x, d, 151), scenarios.simulate_fir_path),
        (SMALL_SIZE, 9_000_011),
        lambda system, x: system.apply(x),
        make_competitor("oaconvolve", lambda system, x: baselines.apply_fir(system.weights, x)),
    ),
    BenchmarkCase(
        "Identification.inverse",
        lambda taps: (widrow.identify(*scenarios.simulate_fir_path(SMALL_SIZE), 37), taps),
        (67, 1009),
        lambda system, taps: system.inverse(taps),
        make_competitor("lstsq", lambda system, taps: baselines.solve_inverse_filters(system.weights, taps)),
    ),
    BenchmarkCase(
        "equalize",
        scenarios.simulate_qpsk,
        (SMALL_SIZE, 3_000_017),
        lambda x, transmitted: widrow.equalize(x, "qpsk", transmitted[:TRAINING_SYMBOL_COUNT]),
        make_wrapped_call("Equalizer", run_equalizer),
    ),
    BenchmarkCase(
        "equalize blind",
        scenarios.simulate_qpsk,
        (SMALL_SIZE, 2_000_003),
        lambda x, _: widrow.equalize(x, "qpsk"),
        make_wrapped_call("Equalizer", lambda x, _: widrow.Equalizer("qpsk").process(x)),
    ),
    BenchmarkCase(
        "Equalizer.process",
        scenarios.simulate_qpsk,
        (SMALL_SIZE, 3_000_017),
        run_equalizer,
        make_c_baseline("NLMS", 31, make_proxy),
    ),
    BenchmarkCase(
        "Equalizer.process chunks",
        scenarios.simulate_qpsk,
        (SMALL_SIZE, 300_007),
        partial(run_equalizer, chunk=CHUNK_SIZE),
        make_wrapped_call("one call", run_equalizer),
    ),
    BenchmarkCase(
        "Equalizer.prepare",
        scenarios.simulate_qpsk,
        (SMALL_SIZE, 8009),
        lambda x, transmitted: widrow.Equalizer("qpsk").prepare(x, transmitted[:TRAINING_SYMBOL_COUNT]),
        make_proxy("one lstsq", lambda x, transmitted: baselines.compute_wiener_error(x, transmitted, 31)),
    ),
    BenchmarkCase(
        "calibrate",
        scenarios.simulate_poses,
        (53, 40_009),
        lambda x: widrow.calibrate(x),
        make_competitor("least_squares", lambda x: baselines.fit_ellipsoid(x)),
    ),
    BenchmarkCase(
        "calibrate log",
        scenarios.simulate_sensor_log,
        (3001, 500_009),
        lambda x: widrow.calibrate(x, fs=50),
        make_competitor("least_squares", lambda x: baselines.fit_ellipsoid(baselines.find_static_poses(x, 25))),
    ),
    BenchmarkCase(
        "Calibration.apply",
        scenarios.make_model_factory(lambda x: widrow.calibrate(x), scenarios.simulate_poses),
        (SMALL_SIZE, 4_000_037),
        lambda calibration, x: calibration.apply(x),
        make_wrapped_call("numpy", lambda calibration, x: (x - calibration.offset) @ calibration.matrix.T),
    ),
    BenchmarkCase(
        "Calibrator.process",
        scenarios.simulate_poses,
        (SMALL_SIZE, 1_500_007),
        lambda x: widrow.Calibrator().process(x),
        make_proxy("least_squares", lambda x: baselines.fit_ellipsoid(x), 20_011),
    ),
    BenchmarkCase(
        "Calibrator.process log chunks",
        scenarios.simulate_sensor_log,
        (3001, 200_003),
        lambda x: call_in_chunks(widrow.Calibrator(fs=50).process, CHUNK_SIZE, x),
        make_wrapped_call("one call", lambda x: widrow.Calibrator(fs=50).process(x)),
    ),
    BenchmarkCase(
        "LinearNetwork.fit",
        scenarios.make_regression_data,
        (211, 400_009),
        lambda x, y: widrow.LinearNetwork().fit(x, y),
        make_competitor("LinearRegression", lambda x, y: baselines.make_linear_regression().fit(x, y), 100_003),
    ),
    BenchmarkCase(
        "LinearNetwork.fit widrow-hoff",
        scenarios.make_regression_data,
        (211, 300_007),
        lambda x, y: widrow.LinearNetwork("widrow-hoff", learning_rate=1e-3, epochs=5).fit(x, y),
        make_competitor("SGDRegressor", lambda x, y: baselines.make_sgd_regressor().fit(x, y)),
    ),
    BenchmarkCase(
        "LinearNetwork.partial_fit",
        scenarios.make_regression_data,
        (211, 30_011),
        lambda x, y: call_in_chunks(widrow.LinearNetwork().partial_fit, CHUNK_SIZE, x, y),
        make_proxy(
            "SGDRegressor", lambda x, y: call_in_chunks(baselines.make_sgd_regressor().partial_fit, CHUNK_SIZE, x, y)
        ),
    ),
    BenchmarkCase(
        "LinearNetwork.partial_fit widrow-hoff",
        scenarios.make_regression_data,
        (211, 70_001),
        lambda x, y: call_in_chunks(
            widrow.LinearNetwork("widrow-hoff", learning_rate=1e-3).partial_fit, CHUNK_SIZE, x, y
        ),
        make_competitor(
            "SGDRegressor", lambda x, y: call_in_chunks(baselines.make_sgd_regressor().partial_fit, CHUNK_SIZE, x, y)
        ),
    ),
    BenchmarkCase(
        "LinearNetwork.predict",
        scenarios.make_model_factory(lambda x, y: widrow.LinearNetwork().fit(x, y), scenarios.make_regression_data),
        (211, 500_009),
        lambda network, x: network.predict(x),
        make_competitor(
            "LinearRegression",
            lambda network, x: baselines.copy_coefficients(baselines.make_linear_regression(), network).predict(x),
        ),
    ),
    BenchmarkCase(
        "LinearNetwork.merge",
        lambda input_count: (
            x := scenarios.generate_noise(5 * input_count, input_count),
            x[:, 0],
            *fit_half_networks(x, x[:, 0]),
        ),
        (23, 701),
        lambda x, y, first, second: copy.copy(first).merge(second),
        make_proxy("a new fit", lambda x, y, *_: widrow.LinearNetwork().fit(x, y)),
    ),
    BenchmarkCase(
        "LinearNetwork.from_layers",
        scenarios.make_linear_layers,
        (23, 1301),
        lambda layers: widrow.LinearNetwork.from_layers(layers),
        make_wrapped_call("numpy", lambda layers: layers[2][0] @ layers[1][0] @ layers[0][0]),
    ),
    BenchmarkCase(
        "Adaline.fit",
        scenarios.make_classification_data,
        (211, 700_001),
        lambda x, y: widrow.Adaline().fit(x, y),
        make_competitor("RidgeClassifier", lambda x, y: baselines.make_ridge_classifier().fit(x, y)),
    ),
    BenchmarkCase(
        "Adaline.partial_fit",
        scenarios.make_classification_data,
        (211, 40_009),
        lambda x, y: call_in_chunks(widrow.Adaline("widrow-hoff", learning_rate=1e-3).partial_fit, CHUNK_SIZE, x, y),
        make_competitor(
            "SGDClassifier", lambda x, y: call_in_chunks(baselines.make_sgd_partial_fit(), CHUNK_SIZE, x, y), 5003
        ),
    ),
    *(
        BenchmarkCase(
            f"Adaline.{method}",
            scenarios.make_model_factory(lambda x, y: widrow.Adaline().fit(x, y), scenarios.make_classification_data),
            (211, 1_200_007),
            lambda network, x, method=method: getattr(network, method)(x),
            make_competitor(
                "LogisticRegression",
                lambda network, x, method=method: getattr(baselines.make_logistic_regression(network), method)(x),
            ),
        )
        for method in ("predict", "predict_proba", "decision_function")
    ),
    *(
        BenchmarkCase(
            f"Madaline.fit {rule}",
            scenarios.make_classification_data,
            (211, large_size),
            lambda x, y, rule=rule: widrow.Madaline(19, rule, epochs=11, attempts=1).fit(
                x, y > 0 if rule == "I" else y
            ),
            make_competitor("MLPClassifier", lambda x, y: baselines.make_mlp_classifier(19, 11).fit(x, y), 10_007),
        )
        for rule, large_size in (("I", 70_001), ("II", 40_009), ("III", 9001))
    ),
    *(
        BenchmarkCase(
            f"Madaline.{method}",
            scenarios.make_model_factory(
                lambda x, y: widrow.Madaline(19, epochs=3, attempts=1).fit(x, y), scenarios.make_classification_data
            ),
            (211, 700_001),
            lambda network, x, method=method: getattr(network, method)(x),
            make_wrapped_call("numpy", lambda network, x: baselines.apply_sign_layers(network, x)),
        )
        for method in ("predict", "decision_function")
    ),
    BenchmarkCase(
        "InvarianceNetwork.fit",
        scenarios.make_binary_images,
        (23, 3001),
        lambda x: widrow.InvarianceNetwork(slabs=64).fit(x),
        make_competitor("numpy", lambda x: baselines.compute_slab_outputs(x)),
    ),
    BenchmarkCase(
        "InvarianceNetwork.transform",
        scenarios.make_model_factory(
            lambda x: widrow.InvarianceNetwork(slabs=64).fit(x), scenarios.make_binary_images, 53
        ),
        (23, 3001),
        lambda network, x: network.transform(x),
        make_competitor("numpy", lambda _, x: baselines.compute_slab_outputs(x)),
    ),
    *(case for row in FORMATS for case in make_format_cases(*row)),
    *make_serialization_cases(
        "filter", lambda taps: adapt_filter(widrow.RLS(taps), *scenarios.simulate_fir_path(53)), (13, 1009)
    ),
    *make_serialization_cases(
        "network",
        lambda input_count: widrow.LinearNetwork().fit(
            scenarios.generate_noise(2 * input_count, input_count), scenarios.generate_noise(2 * input_count)
        ),
        (13, 503),
    ),
    make_plot_case(
        "cancel",
        lambda x, d: widrow.cancel(d, x, fs=scenarios.FS),
        scenarios.simulate_fir_path,
        (SMALL_SIZE, 200_003),
        4,
    ),
    make_plot_case(
        "echo", lambda x, d: widrow.cancel(d, x, fs=scenarios.AUDIO_FS), scenarios.simulate_echo, (9001, 200_003), 4
    ),
    make_plot_case("predict", lambda x: widrow.predict(x), scenarios.simulate_hum, (SMALL_SIZE, 30_011), 3),
    make_plot_case("enhance", lambda x: widrow.enhance(x), scenarios.simulate_hum, (SMALL_SIZE, 30_011), 3),
    make_plot_case(
        "identify", lambda x, d: widrow.identify(x, d, 307), scenarios.simulate_fir_path, (SMALL_SIZE, 30_011), 2
    ),
    make_plot_case(
        "equalize", lambda x, transmitted: widrow.equalize(x, "qpsk"), scenarios.simulate_qpsk, (SMALL_SIZE, 200_003), 3
    ),
    make_plot_case("calibrate", lambda x: widrow.calibrate(x), scenarios.simulate_poses, (53, 3001), 3),
    make_plot_case(
        "compare",
        lambda x, d: widrow.compare(make_comparison_filters(), x, d),
        scenarios.simulate_fir_path,
        (SMALL_SIZE, 200_003),
        3,
    ),
    make_plot_case(
        "filter",
        lambda x, d: adapt_filter(widrow.NLMS(37, record_every=7), x, d),
        scenarios.simulate_fir_path,
        (SMALL_SIZE, 200_003),
        3,
    ),
    make_plot_case(
        "network", lambda x, y: widrow.Adaline().fit(x[:, :2], y), scenarios.make_classification_data, (53, 3001), 1
    ),
    make_command_case(
        "cancel csv",
        scenarios.make_file_factory("in.csv", scenarios.simulate_fir_path, scenarios.FS),
        (SMALL_SIZE, 50_021),
        "--reference 1",
        lambda x, d: [x, widrow.cancel(d, x, fs=scenarios.FS).cleaned],
    ),
    make_command_case(
        "cancel wav",
        scenarios.make_file_factory("in.wav", scenarios.simulate_echo, scenarios.AUDIO_FS),
        (9001, 600_011),
        "--reference 1",
        lambda x, d: [x, widrow.cancel(d, x, fs=scenarios.AUDIO_FS).cleaned],
    ),
    make_command_case(
        "predict",
        scenarios.make_file_factory("in.csv", scenarios.simulate_hum, scenarios.FS),
        (SMALL_SIZE, 30_011),
        "",
        lambda x: [x, *get_attributes(widrow.predict(x), "predicted", "surprise")],
    ),
    make_command_case(
        "enhance",
        scenarios.make_file_factory("in.wav", scenarios.simulate_hum, scenarios.FS),
        (SMALL_SIZE, 40_009),
        "",
        lambda x: get_attributes(widrow.enhance(x), "periodic", "broadband"),
    ),
    make_command_case(
        "identify",
        scenarios.make_file_factory("in.wav", scenarios.simulate_fir_path, scenarios.FS),
        (SMALL_SIZE, 1_400_017),
        "--reference 1",
        lambda x, d: [widrow.identify(x, d).weights],
    ),
    make_command_case(
        "equalize",
        scenarios.make_file_factory("in.wav", lambda size: split_iq(scenarios.simulate_qpsk(size)[0]), 9600),
        (SMALL_SIZE, 900_001),
        "qpsk",
        lambda i, q: split_iq(*get_attributes(widrow.equalize(i + 1j * q, "qpsk"), "soft", "symbols")),
    ),
    make_command_case(
        "calibrate",
        scenarios.make_file_factory("in.csv", scenarios.simulate_poses),
        (53, 20_011),
        "",
        lambda *xyz: [widrow.calibrate(raw := np.column_stack(xyz)).apply(raw)],
    ),
    BenchmarkCase(
        "widrow info",
        scenarios.make_file_factory("in.csv", scenarios.simulate_fir_path, scenarios.FS),
        (SMALL_SIZE, 300_007),
        partial(run_command, "info {}"),
        make_wrapped_call("read", lambda name: widrow.read(name)),
    ),
    BenchmarkCase(
        "widrow train",
        scenarios.make_file_factory("in.csv", scenarios.make_regression_data),
        (211, 10_007),
        partial(run_command, "train {} --target c62 -o out.json --force"),
        make_wrapped_call("pandas, 6 fits", lambda name: baselines.train_model(name)),
    ),
    BenchmarkCase(
        "widrow apply",
        write_table_and_model,
        (211, 10_007),
        partial(run_command, "apply model.json {} -o out.csv --force"),
        make_wrapped_call("pandas, predict", lambda name: baselines.apply_model(name)),
    ),
    *(
        BenchmarkCase(
            f"widrow demo {name}",
            lambda _: (),
            (1,),
            partial(run_command, f"demo {name} --save out.png --force"),
            make_proxy("line plots", lambda: baselines.plot_lines(2003, 3)),
        )
        for name in ("two-weights", "fetal-ecg")
    ),
]
