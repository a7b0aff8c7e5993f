"""The part of the align stage that finds an audio reference at any offset and clock drift, ahead of the segments.

A *lag* is a time in the primary minus the time of the same sound in the reference.
"""
