"""Compare `predict` with the best fixed predictor, one step ahead over the second half of each series.

The series are SILSO's monthly sunspot numbers and the Santa Fe laser, read from the directory WIDROW_RECORDINGS as
timeseries/SN_m_tot_V2.0.csv and timeseries/santafe.dat.
"""

import os
from pathlib import Path

import numpy as np
from timing import print_row

import widrow


def compute_error_ratio(series: np.ndarray) -> float:
    """Return the MSE relative to the best (in hindsight) predictor of 2 to 64 taps fitted to the first half."""
    split_index = len(series) // 2
    errors = []
    for taps in (2, 4, 8, 16, 32, 64):
        regressors = np.column_stack([widrow.lag(series, delays=range(1, taps + 1)), np.ones(len(series))])
        weights = np.linalg.lstsq(regressors[taps:split_index], series[taps:split_index])[0]
        errors.append(np.mean((series - regressors @ weights)[split_index:] ** 2))
    return np.mean((series - widrow.predict(series).predicted)[split_index:] ** 2) / min(errors)


if __name__ == "__main__":
    directory = Path(os.environ["WIDROW_RECORDINGS"], "timeseries")
    sunspots = np.loadtxt(directory / "SN_m_tot_V2.0.csv", delimiter=";", usecols=3)
    print_row(
        "Squared error relative to the fixed predictor",
        "whole",
        "first half",
        "second half",
        "backwards",
        is_header=True,
    )
    for name, series in (("monthly sunspots", sunspots), ("Santa Fe laser", np.loadtxt(directory / "santafe.dat"))):
        variants = series, *np.array_split(series, 2), series[::-1]
        print_row(name, *(f"{compute_error_ratio(variant):.3f}" for variant in variants))
