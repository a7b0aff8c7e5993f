"""Live removal of hum: the adaptive notch filter of Widrow et al. (1975), with Kalman gains and frequency tracking.

The state is the complex amplitude of every line of every source. The signal of interest is the measurement noise:
autoregressive, with a variance that changes quickly. After a surprising sample, a second filter assumes that the hum
has jumped there, and the two are mixed by their likelihoods (a Gaussian sum, after Alspach and Sorenson, 1972).
"""
