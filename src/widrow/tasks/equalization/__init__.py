"""Adaptive channel equalisation for digital communication links."""
