"""The live estimator for short paths.

It is the causal form of the offline model. A bank of Kalman filters with different process noise runs on signals that
are whitened and weighted by an adaptive autoregressive model of the clean signal. Their estimates, and the zero
estimate of a null model with no path, are mixed according to their recent likelihoods.
"""
