"""The offline estimator for short, time-invariant paths, at a small fraction of the smoother's cost.

It is feasible generalised least squares. The noise is autoregressive, with a variance that changes over time. Each
iteration fits that model to the residual and takes a Newton step: the gradient is exact, and the Hessian comes from
correlations that all channels share. The same gradient, block by block, is the score test (Rao 1948) of whether a
fixed path is an adequate model. `gain` adds one time-varying gain to that model.
"""
