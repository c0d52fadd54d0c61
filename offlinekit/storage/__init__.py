"""Bytes on disk: fast HDF5 reading, atomic outputs, digests, and the block runner."""
