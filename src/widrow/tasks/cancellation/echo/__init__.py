"""The acoustic echo canceller: thousands of taps after a bulk delay, with clock drift compensation."""
