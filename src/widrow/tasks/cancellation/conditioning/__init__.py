"""The causal form of the stages before the estimator: sensor faults, and leakage into the references.

Decisions are made at fixed sample counts, so they do not depend on the chunk sizes.
"""
