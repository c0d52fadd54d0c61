"""HDF5 in and out, around h5py where it is slow or unforgiving."""
