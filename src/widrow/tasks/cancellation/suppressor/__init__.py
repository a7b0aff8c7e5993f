"""The residual echo suppressor: a time-varying spectral gain that follows any linear estimator, offline and live.

The *far end* is a reference, and the *near end* is the signal of interest. `model` predicts the power of the residual
echo in bands, `gains` turns that into gains, `frames` applies them, and `stream` is the interface.
"""
