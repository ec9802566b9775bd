"""Exports full-size models with the real frameworks, and compares lowtide with them."""
