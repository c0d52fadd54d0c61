"""The lazy dataset and its views. NumPy only: nothing here opens a file."""
