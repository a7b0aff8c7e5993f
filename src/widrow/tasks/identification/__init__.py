"""System identification: the least-squares FIR filter from inputs to outputs."""
