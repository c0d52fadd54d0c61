"""Prints each library at the lower bound that pyproject.toml states, for `make test-oldest`."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
# gym stays at the version that d4rl is tested with, and torch is for `make test-peers`.
tested = (extras[name] for name in extras.keys() - {"gym", "torch"})
for requirement in sorted(set(project["dependencies"]).union(*tested)):
    print(requirement.replace(">=", "=="))
