"""Lazy arrays, the views over them, and what their values mean."""
