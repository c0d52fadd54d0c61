"""Turns a manifest of format version 1 or 2 into one of the newest version.

Those versions left some facts to be worked out from the history. This is the only code that does
so, and each fact then has its home: in a field's entry, the edit log or the shares.
"""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from offlinekit.base.types import Json, Shape, strict_json
from offlinekit.dataset import derived
from offlinekit.dataset.history import History, entries, options_of
from offlinekit.dataset.manifest import FORMAT_VERSION, Shares
from offlinekit.dataset.take import COUNTS_EMPTY_EPISODES
from offlinekit.edits import log
from offlinekit.edits.affine import Affine, Undo
from offlinekit.edits.columns import Absorbing, Join, Relative, Rename, Reshaping, Rotate
from offlinekit.edits.edit import Edit, Transform, Unrecorded
from offlinekit.edits.pictures import Flip
from offlinekit.edits.rotations import WIDTHS
from offlinekit.fields import paths
from offlinekit.fields.meaning import CHANGED, Form, Origin, column_count, default_kind

# The options that move or replace values in a way that version 1 did not record.
_MOVES = {
    "edit": ("slice", "delta", "rotation", "rot6d", "join", "rename", "pad"),
    "derive": ("attach", "compute"),
    "apply": ("made",),
}


class HasRows(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...


def upgraded(stored: Json, forms: Mapping[str, HasRows] | None = None) -> Json:
    """Return a manifest as the newest version has it. It need not list its fields.

    Args:
        stored: The manifest, of any version.
        forms: The shape and dtype of each field.
    """
    if "format_version" in stored:
        return stored
    history = stored["history"]
    transforms = [log.parse_transform(each) for each in stored["transforms"]]
    sources = [dict(source) for source in stored["sources"]]
    logs = []
    for source, edits in zip(sources, _stored_logs(stored, transforms), strict=True):
        source["details"] = details = dict(source.get("details", {}))
        if details.pop("rewards_changed", False) and log.leaves_as_recorded(edits, "rewards"):
            edits = [*edits, Unrecorded("rewards", "`derive`, `apply` or a plug-in")]
        logs.append(_ending_in(edits, transforms))
    if _is_only_read_as_qlearning(history):
        sources[0]["details"][COUNTS_EMPTY_EPISODES] = True

    result = stored | {"format_version": FORMAT_VERSION, "sources": sources}
    result["edits"] = _grouped(logs)
    shares, count = _shares(history)
    if shares.groups and count == len(sources):
        result["shares"] = shares._asdict()
    if "fields" in stored:
        result["fields"] = [
            entry | _facts_of(entry, (forms or {}).get(entry["path"]), history, sources, logs)
            for entry in stored["fields"]
        ]
    return result


# The edit log


def _stored_logs(stored: Json, transforms: list[Transform]) -> list[list[Edit]]:
    """Return each source's edits. A file stored none if its transforms were all that it knew."""
    count = len(stored["sources"])
    if "edits" not in stored:
        edits: list[Edit] = list(transforms)
        if _has_unrecorded_edits(stored["history"]):
            edits.insert(0, Unrecorded("", "a release of offlinekit that did not record its edits"))
        return [edits] * count
    by_source: dict[int, list[Edit]] = {}
    for group in stored["edits"]:
        edits = _with_undos([log.parse_edit(each) for each in group["steps"]])
        by_source |= dict.fromkeys(group["sources"], edits)
    return [by_source[number] for number in range(count)]


def _with_undos(edits: list[Edit]) -> list[Edit]:
    """An undone normalization was stored as one more, by the method `inverse`."""
    result: list[Edit] = []
    for edit in edits:
        if isinstance(edit, Affine) and edit.method == "inverse":
            last = log.standing(result)[edit.field][-1:]
            if last and isinstance(last[0], Affine) and last[0].inverse() == edit:
                edit = Undo(edit.field, last[0])
        result.append(edit)
    return result


def _ending_in(edits: list[Edit], transforms: list[Transform]) -> list[Edit]:
    """Return a log from which the very transforms that the file stores are read off."""
    wanted = log.standing([])
    for step in transforms:
        if not isinstance(step, Absorbing):
            wanted[step.field].append(step)
    found = log.standing(edits)
    unlike = [path for path in {**wanted, **found} if wanted[path] != found[path]]
    return [*edits, *(log.Restated(path, tuple(wanted[path])) for path in unlike)]


def _grouped(logs: list[list[Edit]]) -> list[Json]:
    groups: dict[str, Json] = {}
    for number, edits in enumerate(logs):
        steps = strict_json(edits)
        groups.setdefault(repr(steps), {"sources": [], "steps": steps})["sources"].append(number)
    return list(groups.values())


def _has_unrecorded_edits(history: History) -> bool:
    for entry in entries(history):
        if _moves_values(entry):
            return True
        # A mixture forgot the arithmetic that was done to some of its inputs only.
        for earlier in entry.get("inputs", ()):
            for options in options_of(earlier, "edit"):
                if options.keys() & {"scale", "shift", "clip"}:
                    return True
    return False


def _moves_values(entry: Json) -> bool:
    """Whether a stage moved or replaced observations or actions."""
    for option in _MOVES.get(entry["stage"], ()):
        given = entry["options"].get(option, ())
        pairs = given if isinstance(given, dict) else dict.fromkeys(given, "")
        for name, value in pairs.items():
            if option == "slice" and value == ":":
                continue
            if _may_reach_a_policy(name) or (option == "rename" and _may_reach_a_policy(value)):
                return True
    return False


def _may_reach_a_policy(pattern: str) -> bool:
    root = paths.root_of(pattern)
    return any(
        fnmatchcase(name, root) or root.startswith(f"{name}[")
        for name in ("observations", "actions")
    )


def _is_only_read_as_qlearning(history: History) -> bool:
    is_only_read = all(entry["stage"] == "convert" for entry in history)
    return is_only_read and any("qlearning" in entry["options"] for entry in history)


# What each field means


def _facts_of(
    entry: Json, rows: HasRows | None, history: History, sources: list[Json], logs: list[list[Edit]]
) -> Json:
    """Return the keys that a field's entry gains."""
    path = entry["path"]
    facts: Json = {}
    origin = _rule_of(history, path)
    if origin is None and path not in paths.END_MARKS and _is_changed(path, history, logs):
        origin = CHANGED
    if origin:
        facts["origin"] = origin._asdict()
    if rows is not None:
        # Every field had a kind. It was stated only if the shape does not give it.
        if entry["kind"] != default_kind(rows.shape[1:], rows.dtype):
            facts["kind_is_stated"] = True
        forms = _forms_of(entry, column_count(rows.shape[1:]), logs)
        if any(forms):
            facts["forms"] = forms
    if entry.get("kind") == "image":
        ways = {_is_upright(path, each, edits) for each, edits in zip(sources, logs, strict=True)}
        if len(ways) == 1 and None not in ways:
            facts["upright"] = ways.pop()
    return facts


def _is_changed(path: str, history: History, logs: list[list[Edit]]) -> bool:
    if any(path in _given_by_user(entry) for entry in entries(history)):
        return True
    edits = (edit for each in logs for edit in each if not isinstance(edit, Rename))
    return any(edit.concerns([path]) for edit in edits)


def _given_by_user(entry: Json) -> set[str]:
    """Return the fields and columns in which `derive` or `apply` put a user's own values."""
    if entry["stage"] not in ("derive", "apply"):
        return set()
    options = entry["options"]
    return {name for key in ("attach", "compute", "made") for name in options.get(key, ())}


def _rule_of(history: History, path: str) -> Origin | None:
    """Return how `derive` last worked a field out, if it did."""
    for entry in reversed(list(entries(history))):
        if entry["stage"] not in ("derive", "apply", "edit"):
            continue
        options = entry["options"]
        summed = list(options.get("to_go", ()))
        if "returns_to_go" in options:
            summed.append("rewards")
        for source in summed:
            if path == derived.to_go_path(source):
                return Origin(derived.TO_GO, source, float(options.get("discount", 1.0)))
        if path == "sample_weights" and "sample_weights" in options:
            temperature = options.get("temperature", derived.TEMPERATURE)
            return Origin(options["sample_weights"], "rewards", temperature)
        if path in _given_by_user(entry):
            return None
        for old, new in options.get("rename", {}).items():
            if paths.is_under(path, new):
                path = old.removesuffix("?") + path.removeprefix(new)
                break
    return None


def _forms_of(entry: Json, width: int, logs: list[list[Edit]]) -> list[str]:
    """Return the form of each column: what all the logs made of it, or what its unit says."""
    by_log = [_forms_made(edits).get(entry["path"], {}) for edits in logs]
    units = entry.get("units") or ""
    forms = []
    for column in range(width):
        made = {each.get(column, Form()) for each in by_log}
        unit = units if isinstance(units, str) else units[column]
        form = Form(motion="per-step" if unit.endswith("/step") else "")
        forms.append(str(form.updated(made.pop()) if len(made) == 1 else form))
    return forms


def _forms_made(edits: Sequence[Edit]) -> dict[str, dict[int, Form]]:
    """Return the forms that rotations and deltas gave to columns, by field and column."""
    forms: dict[str, dict[int, Form]] = {}
    for edit in edits:
        before = forms.get(edit.field, {})
        match edit:
            case Reshaping():
                moved = enumerate(edit.old_columns)
                forms[edit.field] = {new: before[old] for new, old in moved if old in before}
                if isinstance(edit, Rotate):
                    axes = edit.euler if "euler" in (edit.source, edit.target) else ""
                    form = Form(edit.target, before.get(edit.first, Form()).motion, axes)
                    made = range(edit.first, edit.first + WIDTHS[edit.target])
                    forms[edit.field] |= dict.fromkeys(made, form)
            case Relative():
                change = Form(motion="per-step" if edit.state == edit.field else "from-state")
                changed = {i: before.get(i, Form()).updated(change) for i in edit.columns}
                forms[edit.field] = before | changed
            case Join():
                joint: dict[int, Form] = {}
                for path, start in zip(edit.parts, edit.starts, strict=False):
                    joint |= {start + i: form for i, form in forms.pop(path, {}).items()}
                forms[edit.field] = joint
            case Rename():
                moving = [forms.pop(old, {}) for old in edit.old]
                forms |= zip(edit.new, moving, strict=True)
            case Unrecorded():
                forms.pop(edit.field, None)
    return forms


def _is_upright(path: str, source: Json, edits: Sequence[Edit]) -> bool | None:
    stated = set(source["details"].get("conventions", {}).values()) & {"upright", "upside down"}
    if not stated:
        return None
    is_upright = "upright" in stated
    for edit in edits:
        if isinstance(edit, Flip) and edit.field == path and edit.direction != "horizontal":
            is_upright = not is_upright
    return is_upright


# The shares of a mixture


def _shares(history: History) -> tuple[Shares, int]:
    """Return the runs of `mix --balance` whose weights still stand, and the number of sources."""
    shares, count = Shares(), 1
    for entry in history:
        if "episodes/source_weight" in _given_by_user(entry):
            shares = Shares()
        if "inputs" not in entry:
            continue
        inputs = []
        for place, earlier in enumerate(entry["inputs"]):
            inputs.append((shares, count) if place == entry.get("continues") else _shares(earlier))
        starts = tuple(accumulate((sources for _, sources in inputs), initial=0))
        groups = []
        for (inner, _), start in zip(inputs, starts, strict=False):
            groups += [tuple(start + edge for edge in group) for group in inner.groups]
        count = starts[-1]
        if entry["options"].get("balance"):
            shares = Shares((*groups, starts), are_fractions=True)
        else:
            shares = Shares(tuple(groups), len(inputs) == 1 and inputs[0][0].are_fractions)
    return shares, count
