"""Statistics and expressions."""
