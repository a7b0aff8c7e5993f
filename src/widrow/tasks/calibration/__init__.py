"""Accelerometer and magnetometer calibration."""
