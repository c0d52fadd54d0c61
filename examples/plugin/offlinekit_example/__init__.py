"""An example plug-in for offlinekit. Its pyproject.toml names what it adds."""
