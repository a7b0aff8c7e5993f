"""Behaviour common to the results of all tasks."""

import json

import numpy as np
import pandas as pd
import pytest

import widrow

TASKS = {
    "predict": lambda x: widrow.predict(x, memory=np.inf),
    "enhance": widrow.enhance,
    "identify": lambda x: widrow.identify(x[:4], x[:4], 1),  # too few samples for a hold-out set
    "equalize": lambda x: widrow.equalize(np.sign(x), "bpsk"),
    "calibrate": lambda x: widrow.calibrate(np.vstack([np.eye(3), -np.eye(3)])),  # no degrees of freedom
    "compare": lambda x: widrow.compare([widrow.NLMS(2), widrow.LMS(2, mu=100)], x, x),  # LMS diverges
}


@pytest.mark.parametrize("task", TASKS)
def test_result_provides_text_summary_and_strict_json(rng, task):
    result = TASKS[task](rng.standard_normal(300))
    assert str(result) == result.text()
    assert json.loads(json.dumps(result.as_dict(), allow_nan=False)).keys() == result.as_dict().keys()


@pytest.mark.parametrize("task", [widrow.predict, widrow.enhance, lambda x: widrow.identify(x, x)])
def test_result_metric_is_scalar_for_1d_input_and_array_for_multichannel(rng, task):
    x = rng.standard_normal((300, 2))
    assert isinstance(task(x[:, 0]).taps, int)
    assert task(x).taps.shape == (2,)


@pytest.mark.parametrize("dtype", ["Float64", "Int64", object])
def test_pandas_missing_value_is_gap(rng, dtype):
    values = rng.integers(-99, 99, (200, 2)).astype(float)
    values[50, 0] = np.nan
    frame = pd.DataFrame(values).astype("Int64").astype(dtype)
    assert frame.iloc[50, 0] is pd.NA
    np.testing.assert_array_equal(widrow.predict(frame, taps=2).error, widrow.predict(values, taps=2).error)
    np.testing.assert_array_equal(
        widrow.identify(frame, frame[0]).weights, widrow.identify(values, values[:, 0]).weights
    )


def test_long_multichannel_filter_matches_convolution(rng):
    x, paths = rng.standard_normal((40_000, 2)), rng.standard_normal((2, 2, 50))
    d = np.column_stack(
        [sum(np.convolve(*pair)[: len(x)] for pair in zip(x.T, output_paths, strict=True)) for output_paths in paths]
    )
    system = widrow.identify(x, d, 50, at_rest=np.True_)
    for sample_count in (3, 1000, len(x)):
        np.testing.assert_allclose(system.apply(x[:sample_count]), d[:sample_count], atol=1e-9)
