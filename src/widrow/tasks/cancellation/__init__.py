"""Interference cancellation, for a complete recording (`offline`) or a stream (`live`)."""
