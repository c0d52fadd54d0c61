"""The tool's version. The file format has its own, in `formats.canonical`."""

__version__ = "0.2.0"
