"""Home-made arrays: `.npz`, `.npy`, pickles, HDF5 with other names, and folders of them."""

from offlinekit.formats.arrays.reader import detect, read

__all__ = ["detect", "read"]
