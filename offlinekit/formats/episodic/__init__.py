"""Sources that store each episode apart: as a group, a file or a folder."""
