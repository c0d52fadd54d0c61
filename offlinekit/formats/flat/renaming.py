"""Sorts the arrays of a flat source into our names, `infos` and metadata."""

from collections.abc import Mapping

from offlinekit.core import paths
from offlinekit.core.errors import DataError, UsageError, suggestion
from offlinekit.core.types import Shape
from offlinekit.formats.flat.assembly import FLAT_ROOTS


def renamed(names: Mapping[str, object], mapping: Mapping[str, str], where: str) -> dict[str, str]:
    """Return each source path's name after `--map OURS=THEIRS`, which may name arrays or groups.

    What had one of the mapped names before moves under `infos`, or goes if THEIRS is empty.
    """
    result = {}
    for ours, theirs in mapping.items():
        if paths.root_of(ours) not in FLAT_ROOTS or {"", ".", ".."} & {*ours.split("/")}:
            raise UsageError(f"--map cannot make {ours!r}. {suggestion(ours, FLAT_ROOTS)}")
        if theirs and not paths.under(names, theirs):
            raise DataError(f"{where}: there is no {theirs!r} to map. {suggestion(theirs, names)}")
        for path in paths.under(names, theirs) if theirs else ():
            result[path] = ours + path.removeprefix(theirs)
    for path in names:
        if path not in result:
            taken = next((ours for ours in mapping if paths.is_under(path, ours)), None)
            if taken is None or mapping[taken]:
                result[path] = path if taken is None else f"infos/{path}"
    return {path: result[path] for path in names if path in result}


def sort_arrays(
    shapes: Mapping[str, Shape], mapping: Mapping[str, str], where: str
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the source's path for each per-step field, and for each piece of metadata.

    `metadata/` is told by its path, as a weight matrix can have N rows by chance. An array of
    unknown name is per step if it has as many rows as the observations.
    """
    names = renamed(shapes, mapping, where)
    observed = (
        shapes[path] for path, name in names.items() if paths.is_under(name, "observations")
    )
    steps = next(observed, ())[:1]
    fields, metadata = [], []
    for path, name in names.items():
        root = paths.root_of(name)
        if root in FLAT_ROOTS and (shapes[path] or root != "infos"):
            fields.append((name, path))
        elif root != "metadata" and steps and shapes[path][:1] == steps:
            fields.append((f"infos/{name}", path))
        elif steps:
            metadata.append((name.removeprefix("metadata/"), path))
        else:
            fields.append((name, path))  # So that the error about observations can list them.
    return _distinct(fields), _distinct(metadata)


def _distinct(pairs: list[tuple[str, str]]) -> dict[str, str]:
    """Give every array a name of its own, where two want one or an array wants a group's."""
    result: dict[str, str] = {}
    for name, path in sorted(pairs, key=lambda pair: pair[0] != pair[1]):
        while name in result:
            name += "_"
        result[name] = path
    while group := paths.clash(result):
        inner = f"{group}/{group.rpartition('/')[2]}"
        while paths.under(result, inner):
            inner += "_"
        result[inner] = result.pop(group)
    order = {path: index for index, (_, path) in enumerate(pairs)}
    return dict(sorted(result.items(), key=lambda item: order[item[1]]))
