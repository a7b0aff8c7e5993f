"""A time-varying gain, for any estimator: its Kalman smoother, and the selection of its process model."""
