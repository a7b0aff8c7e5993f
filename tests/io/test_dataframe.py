"""pandas objects as inputs and outputs of the tasks."""

import numpy as np
import pandas as pd
import pytest

import widrow


@pytest.mark.parametrize("columns", ["left", ["left", "right"]])
def test_cancel_preserves_pandas_index_and_names(columns, rng):
    frame = pd.DataFrame(rng.standard_normal((300, 3)), pd.date_range("2020", periods=300), ["left", "right", "noise"])
    result = widrow.cancel(frame[columns], frame["noise"], method=widrow.NLMS(2))
    array_result = widrow.cancel(frame[columns].to_numpy(), frame["noise"].to_numpy(), method=widrow.NLMS(2))
    assert np.array_equal(result.cleaned, array_result.cleaned)
    assert_equal = pd.testing.assert_series_equal if columns == "left" else pd.testing.assert_frame_equal
    assert_equal(result.cleaned + result.interference, frame[columns])
    assert widrow.plot(result).axes


def test_predict_preserves_pandas_index(rng):
    series = pd.Series(rng.standard_normal(100), pd.date_range("2020", periods=100), name="level")
    result = widrow.predict(series, taps=2)
    pd.testing.assert_series_equal((result.predicted + result.error)[10:], series[10:])
    assert len(result.forecast(100).values) == 100
    assert widrow.plot(result).axes
