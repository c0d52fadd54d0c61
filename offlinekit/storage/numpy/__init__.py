"""NumPy files and pickles."""
