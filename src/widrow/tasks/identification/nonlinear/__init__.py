"""Nonlinear models: a static curve before or after a linear model, or a sparse polynomial with memory."""
