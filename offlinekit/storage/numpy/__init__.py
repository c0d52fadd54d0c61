"""Files of arrays and Python values: `.npy`, `.npz`, pickles and torch's."""
