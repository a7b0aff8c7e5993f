"""Leakage of the signal of interest into the references.

The interference is the source that dominates the references. Whatever else they contain, if it reaches the primary by
another path, is signal of interest. Each module detects one form of that from the data:

- `instantaneous`: intermittent interference, such as blinks, in sensors that mix their sources without delay;
  `two_paths` has its test
- `convolutive`: two sources that take turns, and reach each other's sensor with a delay
- `average`: a reference that is the mean of the primaries
- `transients`: continuous interference, and a signal of one-sided events that a flexible path would fit
"""
