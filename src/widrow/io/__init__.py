"""Reading and writing recordings and models."""
