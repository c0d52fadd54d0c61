"""Bytes on disks and servers: inputs, outputs, downloads, scratch files, and their containers."""
