"""Records what a release accepts and writes, in the JSON file that its argument names.

Run it once, on that release, and never again: later releases are tested against its record.
"""

import inspect
import json
import os
import shlex
import sys
import tempfile

import click
from click.testing import CliRunner

import offlinekit
import offlinekit.training
from offlinekit.cli.main import cli
from tests.support.data import GOLDEN
from tests.support.rules import manifest_of

# Each is run with `-o` and the name of its number, so a later one can read `3` for the fourth's.
COMMANDS = [
    "convert offline.hdf5",
    "convert expert.hdf5 --qlearning --keep observations --keep actions --keep rewards",
    "convert offline.hdf5 expert.hdf5 --limit 3 --drop infos --boundaries flags --tag a=b",
    "convert offline.hdf5 --map next_observations= --from d4rl --on-error skip",
    "select 0 --top 10% --by discounted_return --discount 0.9",
    "select 0 --episodes 0:20,-1 --where 'length > 12' --sample 5 --seed 3",
    "select 0 --where-step 'norm(actions[0:2]) > 0.4' --first 9 --last 7",
    "select 0 --stride 3 --random-offset",
    "select 0 --top 200steps --invert",
    "mask 0 --split train=0.9 --split valid=10% --stratify 'return > 15' --group-duplicates",
    "mask 9 --name early --mask train --first 4",
    "mix --expert expert.hdf5 --offline 0 --expert-episodes 2 --offline-episodes 9",
    "mix --expert expert.hdf5 --offline 0 --expert-ratio 0.2 --steps 500 --replace",
    "mix 0 expert.hdf5 --label a --label b --weight 1 --weight 2.5 --balance",
    "edit 0 --slice observations=0:5,-1 --scale rewards=10 --shift rewards=-5 --clip actions=:0.5",
    "edit 0 --rot6d actions --cast observations=float16 --drop infos",
    "edit 0 --join observations=observations,actions --rename rewards=infos/paid",
    "derive 0 --returns-to-go --discount 0.99 --timesteps --time-limit 20",
    "derive 0 --delay-rewards --sample-weights return --temperature 0.5",
    "derive 0 --segments --closed 'actions[0] > 0'",
    "normalize 0",
    "normalize 0 --field actions=min-max --field observations --eps 1e-3 --leave actions=-1",
    "normalize 0 --field observations=quantile --field rewards=return-range --clip 2",
    "normalize 20 --inverse",
    "absorb 20",
    "absorb 0 --style dac --inner-terminals stop",
]


def flags():
    """Return, by command and flag, whether the flag takes a value and whether it may repeat."""
    # Click keeps a command's help option from its first context, so this must be the real one.
    root = click.Context(cli, **cli.context_settings)
    commands = {name: cli.get_command(root, name) for name in cli.list_commands(root)}
    return {
        name: {
            flag: f"{'switch' if option.is_flag else 'value'}{'s' if option.multiple else ''}"
            for option in command.get_params(root)
            if isinstance(option, click.Option)
            for flag in option.opts
        }
        for name, command in commands.items()
    }


def parameters():
    """Return the parameters of each public function and class: by position, and by keyword."""
    found = {}
    for module in (offlinekit, offlinekit.training):
        for name in module.__all__:
            if name.startswith("_") or name == "Dataset" or name.endswith("Error"):
                continue
            listed = inspect.signature(getattr(module, name)).parameters.values()
            found[name] = {
                "positional": [p.name for p in listed if p.kind <= p.VAR_POSITIONAL],
                "keyword": [
                    p.name for p in listed if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
                ],
            }
    return found


def outputs():
    """Run the commands in the current folder, and return the digests of each one's arrays."""
    for name in ("offline.hdf5", "expert.hdf5"):
        os.symlink(GOLDEN / name, name)
    found = {}
    for number, command in enumerate(COMMANDS):
        result = CliRunner().invoke(cli, [*shlex.split(command), "-o", str(number)])
        assert result.exit_code == 0, result.output
        manifest = manifest_of(str(number))
        digests = {field["path"]: field["digest"] for field in manifest["fields"]}
        found[command] = {"digests": digests | manifest["arrays"]}
    return found


if __name__ == "__main__":
    with open(sys.argv[1], "x") as file, tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        record = {"flags": flags(), "parameters": parameters(), "outputs": outputs()}
        json.dump(record, file, indent=1)
