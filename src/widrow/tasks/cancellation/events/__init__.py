"""Interference that repeats at events, such as heartbeats or stimulation pulses, and needs no reference.

This is the canceller of Widrow et al. (1975) with an impulse train as the reference, so the path is a template.
Signals here have shape (channels, samples), templates (channels, lags), and epochs (events, channels, lags).
"""
