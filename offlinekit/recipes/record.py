"""From an output back to its recipe: `recipe` prints it, and `verify` runs it and compares."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from offlinekit import io
from offlinekit.base.call import INPUT
from offlinekit.base.messages import DataError, Setting, UsageError, listing, log
from offlinekit.base.options import Option, checked
from offlinekit.base.types import Json, PathLike
from offlinekit.dataset import history
from offlinekit.dataset.dataset import Dataset
from offlinekit.dataset.history import History
from offlinekit.formats import registry
from offlinekit.formats.provenance import fingerprint
from offlinekit.inspection.diff import diff
from offlinekit.recipes.plan import gym_module, key_of, operation_named
from offlinekit.recipes.run import run
from offlinekit.recipes.text import Raw, RecipeText
from offlinekit.storage import outputs, temporary
from offlinekit.storage.inputs import read_json, reading
from offlinekit.storage.remote import is_address


def recipe(output: io.Data) -> str:
    """Return a recipe that makes an output of offlinekit again, as TOML.

    Its inputs are parameters, with their names and digests. Comments at its top name whatever
    cannot be repeated, such as an array that was handed in from Python.

    Args:
        output: A canonical file, an export, a statistics file, or a dataset.
    """
    return str(_Retraced(output if isinstance(output, Dataset) else _named(output)).text)


@checked
def verify(
    output: PathLike,
    *,
    inputs: Annotated[Sequence[PathLike], Option("DIR")] = (".",),
    imports: Annotated[Sequence[str], Option("MODULE")] = (),
    download: bool = False,
) -> Json:
    """Make an output again from its inputs, and return what `diff` says of the two.

    Raises `DataError` if that cannot be done, as when an input is not found.

    Args:
        output: A canonical file, an export or a statistics file.
        inputs: Look for its inputs under these folders. Default: the working folder.
        imports: Let its recipe name functions and environments of these modules.
        download: Let it download the dataset ids that are not on this machine.
    """
    output = _named(output)
    retraced = _Retraced(output)
    if retraced.gaps:
        raise DataError(
            f"{output} cannot be made again: {'; '.join(dict.fromkeys(retraced.gaps))}."
        )
    parameters, folders = {}, _Folders(inputs)
    for name, wanted in retraced.inputs.items():
        if "id" in wanted:
            parameters[name] = _allowed_id(str(wanted["id"]), download, imports)
        else:
            parameters[name] = folders.find(wanted)
            log.info(f"Found {wanted['name']} at {parameters[name]}.")
    with temporary.private("verify", is_folder=True) as folder:
        path = Path(folder, "recipe.toml")
        path.write_text(str(retraced.text), encoding="utf-8")
        with outputs.writing(sync=False), _without_notes():
            try:
                (made,) = run(path, Path(folder, "again"), parameters, imports=imports)
            except DataError as error:
                raise DataError(f"{output} cannot be made again: " + error.message) from error
        if retraced.is_statistics:
            return _diff_of_statistics(read_json(output), read_json(made))
        try:
            return diff(output, made)
        except DataError:
            # If it was changed since, the answer is where, and not that it fails its digests.
            return diff(output, made, accept_edits=True)


@contextmanager
def _without_notes() -> Iterator[None]:
    """The notes of the second making would tell of files that are about to go."""

    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    log.addFilter(is_warning)
    try:
        yield
    finally:
        log.removeFilter(is_warning)


def _named(output: PathLike) -> PathLike:
    return registry.dataset_of_run(os.fspath(output)) if os.path.isdir(output) else output


class _Retraced:
    """The recipe of an output, made of its history.

    Attributes:
        inputs: By parameter: the fingerprint or the id of each input.
        gaps: What cannot be repeated.
    """

    def __init__(self, output: io.Data) -> None:
        self.text = RecipeText()
        self.inputs: dict[str, Json] = {}
        self.gaps: list[str] = []
        where = output.name if isinstance(output, Dataset) else os.fspath(output)
        record = _record_of(output)
        # The record is text that anyone may have edited.
        with reading(where):
            last = self._result(record["history"])
            self.is_statistics = record["history"][-1]["stage"] == "stats"
            if not last.startswith("@"):
                last = self.text.step("convert", {INPUT: [last]}, {})
            if record.get("tags"):
                self.text.extend(last, tags=dict(sorted(record["tags"].items())))
        is_file = not isinstance(output, Dataset) and not io.is_recipe(output)
        name = os.path.basename(os.path.abspath(where)) if is_file else "dataset.hdf5"
        self.text.extend(last, output=name)
        self.text.comments = [f"Cannot be repeated: {gap}." for gap in dict.fromkeys(self.gaps)]

    def _result(self, entries: History, role: str = INPUT) -> str:
        """Add the steps of a history, and return what stands for its result.

        Args:
            role: What it is given as, such as `expert`. Its inputs' parameters are named so.
        """
        # What came before an input was read, such as the making of an export, is not needed.
        starts = [place for place, entry in enumerate(entries) if "input" in entry]
        start = max(starts, default=0)
        latest = ""
        for place, entry in enumerate(entries[start:], start):
            inputs: dict[str, list[str]]
            if "input" in entry:
                inputs = {INPUT: [self._parameter(key_of(role), entry["input"])]}
            elif "inputs" in entry:
                inputs = self._joined_inputs(entry, latest)
            else:
                inputs = {INPUT: [latest or self._unknown_input()]}
            for option, described in entry.get("statistics", {}).items():
                inputs[option] = [self._statistics(described, entries[:place])]
            latest = self._step(entry, inputs)
        return latest or self._unknown_input()

    def _joined_inputs(self, entry: Json, latest: str) -> dict[str, list[str]]:
        inputs: dict[str, list[str]] = {}
        roles = entry.get("roles", [INPUT] * len(entry["inputs"]))
        for place, (role, earlier) in enumerate(zip(roles, entry["inputs"], strict=True)):
            result = latest if place == entry.get("continues") else self._result(earlier, role)
            inputs.setdefault(role, []).append(result)
        return inputs

    def _statistics(self, described: Json, before: History) -> str:
        if "input" in described:
            return self._parameter("statistics", described["input"])
        return self._result(history.of_statistics(described, before))

    def _step(self, entry: Json, inputs: dict[str, list[str]]) -> str:
        command, options = entry["stage"], dict(entry["options"])
        if command == "concatenate":
            command = "convert"
        elif command == "encode":
            command, options = "convert", {"image_codec": options["image_codec"]}
            return self.text.step(command, inputs, options)
        try:
            known = operation_named(command).parameters
        except UsageError:
            self.gaps.append(f"{command} is a stage of a plug-in that is not installed")
            return self.text.step(command, inputs, options)
        recorded, options = options, {}
        for name, parameter in known.items():
            # The others would name files and servers, which the user alone may do.
            if name in recorded and parameter.option.recorded and not parameter.is_input:
                options[name] = value = recorded[name]
                if isinstance(value, dict):
                    keys = entry.get("order", {}).get(name, sorted(value))
                    options[name] = {key: value[key] for key in keys}
        for name in entry.get("unrepeatable", ()):
            self.gaps.append(f"`{key_of(name)}` of {command} was handed in from Python")
        for file in entry.get("files", ()):
            name, stand_in = file["option"], self._parameter(key_of(file["option"]), file)
            if known[name].form == "single":
                options[name] = stand_in
            else:
                options[name] = options[name].copy()
                options[name][file["key"]] = stand_in
        if command == "convert" and not options and len(inputs[INPUT]) == 1:
            return inputs[INPUT][0]  # Every step reads a plain input by itself.
        return self.text.step(command, inputs, options)

    def _parameter(self, stem: str, described: Json) -> Raw:
        default = described.get("id", described.get("name"))
        if "id" in described:
            help = "A dataset id."
        elif "digest" in described:
            help = f"{default}: {described['size']:,} bytes, digest {described['digest']}."
        else:
            origin = f"came from {described['from']}"
            self.gaps.append(f"{default} {origin}")
            # Nothing tells it from another of its name, so it is never taken for one.
            help, default = f"{default}, which {origin} ({len(self.gaps)}).", None
        stand_in = self.text.parameter(stem, help, default)
        self.inputs[stand_in[1:-1]] = described
        return stand_in

    def _unknown_input(self) -> Raw:
        described = {
            "name": "an input",
            "from": "a file that does not name it, as in version 0.1",
        }
        return self._parameter("input", described)


def _record_of(output: io.Data) -> Json:
    """Return the history and the tags of an output."""
    if isinstance(output, Dataset) or io.is_recipe(output):
        return io.open(output).manifest.to_json()
    if not os.path.exists(output) and not is_address(os.fspath(output)):
        raise DataError(f"{output}: there is no such file or folder. Check the path.")
    record = registry.manifest_of(output)
    if record is None and os.path.isfile(output):
        with reading(os.fspath(output)), open(output, "rb") as file:
            is_json = file.read(1) == b"{"
        record = read_json(output) if is_json else None
    if not (record and record.get("history")):
        raise DataError(
            f"{output}: it has no record of how it was made. Canonical files, exports, and "
            "statistics in offlinekit's own layout have one."
        )
    return record


def _allowed_id(id: str, download: bool, imports: Sequence[str]) -> str:
    """The id comes from the record, which anyone may have written."""
    if io.is_recipe(id) or os.path.exists(id):
        raise DataError(f"The input {id} is recorded as a dataset id, and here it is none.")
    module = gym_module(id)
    if module and module not in imports:
        allow = Setting("imports", module)
        raise DataError(f"The input {id} imports a module. If you trust it, add " + allow)
    is_local = any(entry["id"] == id for entry in io.list_datasets(local=True))
    if not (is_local or download):
        raise DataError(
            f"The input {id} is not on this machine. To fetch it, add " + Setting("download", True)
        )
    return id


class _Folders:
    """What lies under some folders. They are gone through once, for any number of inputs."""

    def __init__(self, folders: Sequence[PathLike]) -> None:
        self.folders = folders
        self.by_name: dict[str, list[str]] = defaultdict(list)
        self.by_size: dict[int, list[str]] = defaultdict(list)
        for path in self._paths():
            # A recipe would be run, and may name anything.
            if os.path.exists(path) and not io.is_recipe(path):
                self.by_name[os.path.basename(os.path.abspath(path))].append(path)
                if os.path.isfile(path):
                    self.by_size[os.path.getsize(path)].append(path)
        self._digest_of = cache(lambda path: fingerprint(path)["digest"])

    def _paths(self) -> Iterator[str]:
        for top in self.folders:
            if not os.path.exists(top):
                raise DataError(f"{top}: there is no such folder. Check the path.")
            yield os.fspath(top)
            for folder, folders_in_it, files in os.walk(top):
                for name in sorted([*folders_in_it, *files]):
                    yield os.path.join(folder, name)

    def find(self, wanted: Json) -> str:
        """Return the file or folder of this fingerprint. A file is found under any name."""
        namesakes = self.by_name[wanted["name"]]
        # Its own name comes first, since a reader may know a published dataset by that.
        for path in chain(namesakes, self.by_size[wanted["size"]]):
            if self._digest_of(path) == wanted["digest"]:
                return os.path.abspath(path)
        raise DataError(
            "The input {name}, of {size:,} bytes, is not under {folders}.{others} Name its folder "
            "with {option}.",
            name=wanted["name"],
            size=wanted["size"],
            folders=listing(self.folders),
            others=f" {listing(namesakes)} has its name, but other content." if namesakes else "",
            option=Setting("inputs"),
        )


def _diff_of_statistics(theirs: Json, ours: Json) -> Json:
    """Compare the figures, and give the result the form of `diff`'s."""
    first, second = dict(_figures(theirs)), dict(_figures(ours))
    differences = []
    for path in first | second:
        if first.get(path) != second.get(path):
            message = f"{first.get(path, 'nothing')} against {second.get(path, 'nothing')}"
            differences.append({"path": path, "message": message})
    return {
        "same": not differences,
        "compared": len(first | second),
        "differences": differences,
        "notes": [],
        "largest_tolerated": 0.0,
    }


def _figures(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        if not prefix and key in ("describes", "history", "tags", "digest"):
            continue
        if isinstance(value, Mapping):
            yield from _figures(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value
