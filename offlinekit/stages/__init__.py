"""Pure functions from datasets to a dataset. None copies data or writes a file."""
