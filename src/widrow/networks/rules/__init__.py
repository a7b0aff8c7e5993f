"""Madaline training: Rules I, II and III, and their common training loop."""
