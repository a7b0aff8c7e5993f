"""Streaming adaptive filters: a common base class, and one module for each algorithm."""
