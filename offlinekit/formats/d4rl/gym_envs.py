"""Reads a registered gym environment that has `get_dataset()`, as D4RL's and its imitators' do."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from offlinekit.base.messages import DataError, OfflinekitError, Setting, UsageError, import_extra
from offlinekit.base.types import Json
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.manifest import Source
from offlinekit.fields import spaces, views
from offlinekit.formats.arrays.names import name_arrays
from offlinekit.formats.arrays.options import BoundaryHints, FlatOptions
from offlinekit.formats.arrays.reader import read_tree
from offlinekit.formats.d4rl import catalogue, files


def read_env(env_id: str, options: FlatOptions, imports: Sequence[str]) -> Dataset:
    where = f"gym:{env_id}"
    module, colon, name = env_id.partition(":")
    if colon:
        # gym would import that module, and an input's name may come from someone else's recipe.
        raise UsageError(
            "{where} names a module to import. Name the environment as gym:{name}, with {imports}.",
            where=where,
            name=name,
            imports=Setting("imports", [module]),
        )
    # Environments print as they load, and standard output is for results.
    with redirect_stdout(sys.stderr):
        env = _make(env_id, imports, where)
        try:
            tree, source = _get_dataset(env, where), _source(env, env_id)
            declared = {"observations": env.observation_space, "actions": env.action_space}
        finally:
            env.close()

    hints = BoundaryHints(step_limit=source.step_limit)
    entry = catalogue.entries().get(env_id)
    if entry:
        options = replace(options, qlearning=options.qlearning or options.qlearning_if_d4rl)
        hints = files.boundaries_of(entry, options)
    named = name_arrays(tree, options, where)
    size = sum(np.asarray(array).nbytes for array in (named.fields | named.singles).values())
    source = replace(source, size=size)
    dataset = read_tree(named, name=where, source=source, options=options, hints=hints)
    fields = {}
    for path, theirs in declared.items():
        space = _space(theirs, dataset, path)
        if space and path not in options.map:
            fields[path] = views.described(dataset[path], space=space)
    return dataset.with_rows(fields)


def _make(env_id: str, imports: Sequence[str], where: str) -> Any:
    for module in imports:
        try:
            import_module(module)
        except Exception as error:
            raise UsageError(
                Setting("imports", [module]) + f" failed: {type(error).__name__}: {error}. "
                "Install it, or put its folder on PYTHONPATH."
            ) from error
    # An environment registers with one of the two; gymnasium is tried if something imported it.
    gym = sys.modules.get("gymnasium")
    if gym is None or env_id not in gym.registry:
        gym = import_extra("gym", "gym", "Reading gym:ENV_ID")
    try:
        return gym.make(env_id)
    except Exception as error:
        raise DataError(
            f"{where}: gym cannot make it ({str(error).strip() or type(error).__name__}). "
            "Check the id, and name the module that registers it with "
            + Setting("imports", ["MODULE"])
            + "."
        ) from error


def _attribute(env: Any, name: str) -> Any:
    """Return an attribute of the outermost wrapper that has it, or None."""
    while env is not None and not hasattr(env, name):
        env = vars(env).get("env")
    return getattr(env, name, None)


def _get_dataset(env: Any, where: str) -> Mapping[Any, Any]:
    get_dataset = _attribute(env, "get_dataset")
    if get_dataset is None:
        raise DataError(f"{where}: this environment has no get_dataset(). Name an offline one.")
    try:
        tree = get_dataset()
    except (OfflinekitError, MemoryError):
        raise
    except Exception as error:
        raise DataError(
            f"{where}: its get_dataset() failed with {type(error).__name__}: {error}. "
            "Run again with --debug to see where."
        ) from error
    if not isinstance(tree, Mapping):
        raise DataError(
            f"{where}: its get_dataset() gave a {type(tree).__name__}, not a dict of arrays. "
            "Pickle that, and name the file."
        )
    return tree


def _source(env: Any, env_id: str) -> Source:
    low, high = (_attribute(env, f"ref_{end}_score") for end in ("min", "max"))
    return Source(
        env_id,
        "gym",
        env_id=env_id,
        step_limit=getattr(env.spec, "max_episode_steps", None),
        ref_min_score=None if low is None else float(low),
        ref_max_score=None if high is None else float(high),
    )


def _space(space: Any, dataset: Dataset, path: str) -> Json | None:
    if path not in dataset or getattr(space, "shape", None) != dataset[path].row_shape:
        return None
    match type(space).__name__:
        case "Box":
            return spaces.box(space.low, space.high)
        case "Discrete" if dataset[path].kind == "integer":
            return {"type": "Discrete", "n": int(space.n), "start": int(getattr(space, "start", 0))}
    return None
