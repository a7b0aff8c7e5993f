"""Nonlinear paths and carrier offsets, as a transform of the references ahead of the linear estimators.

`screening` and `carrier` are the cheap tests, `fit` estimates the transform, and `offline` and `live` keep it only if
an estimator then does better.
"""
