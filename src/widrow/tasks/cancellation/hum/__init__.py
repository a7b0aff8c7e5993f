"""Offline removal of mains hum and other lines, with no reference.

    primary[c, t] = clean[c, t] + Re sum_k gain[c, k](t) envelope(t) exp(i k phase(t))

Each source has one phase and one envelope, which all its harmonics k and all channels c share, and which may jump at
change points. A gain is constant unless the evidence favours a slow variation.
"""
