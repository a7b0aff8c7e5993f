"""Pole-zero models: the output-error fit, and the selection of its orders."""
