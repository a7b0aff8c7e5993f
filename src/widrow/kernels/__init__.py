"""Compiled building blocks. Nothing here validates its input or allocates per sample."""
