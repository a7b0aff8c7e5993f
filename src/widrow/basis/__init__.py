"""Basis expansions, which make a nonlinear model linear in its weights."""
