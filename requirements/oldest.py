"""Prints each library at the lower bound that pyproject.toml states, for `make test-oldest`."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
# gym stays at the version that d4rl is tested with, torch is for `make test-peers`, and
# huggingface_hub needs a newer click than the oldest.
tested = (extras[name] for name in extras.keys() - {"gym", "torch", "hf"})
for requirement in sorted(set(project["dependencies"]).union(*tested)):
    print(requirement.replace(">=", "=="))
