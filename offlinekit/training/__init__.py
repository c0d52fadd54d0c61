"""Feed a trainer straight from a file."""
