"""The offline engine for short paths.

    primary(t) = clean_signal(t) + sum over terms of gain(t) * (shape convolved with the references)(t)

A shape is a vector of FIR weights. The first term has a constant gain and is the fixed path; each further term with
a time-varying gain is one direction in which the path changes. The clean signal is the measurement noise, modelled as
coloured Gaussian noise with a time-varying variance.

The shapes are estimated by generalised least squares with a Gaussian prior, and the gains by a Kalman smoother. The
delays, the priors, the process noise and the number of terms are selected by marginal likelihood.

`log_evidence` always means the log marginal likelihood ratio against a model without the term. Its unit, and that of
every threshold and penalty compared with it, is half a nat for real signals and one nat for complex signals.
"""
