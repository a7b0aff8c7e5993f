"""Prediction, forecasting and the adaptive line enhancer."""
