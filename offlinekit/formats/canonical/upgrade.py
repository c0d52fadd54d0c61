"""Turns a manifest of format version 1 or 2 into one of the newest version.

Those versions left some facts to be worked out from the history. This is the only code that does
so, and each fact then has its home: in a field's entry, a source, the edit log or the shares.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any, Protocol, TypeVar

import numpy as np

from offlinekit.base.types import Json, Shape, strict_json
from offlinekit.dataset import derived
from offlinekit.dataset.manifest import FORMAT_VERSION, Shares
from offlinekit.dataset.take import COUNTS_EMPTY_EPISODES
from offlinekit.edits import log
from offlinekit.edits.affine import Affine, Undo
from offlinekit.edits.columns import (
    Absorbing,
    Cast,
    Fill,
    Join,
    Pad,
    Relative,
    Rename,
    Reshaping,
    Rotate,
)
from offlinekit.edits.edit import Edit, Transform, Unrecorded
from offlinekit.edits.pictures import Flip
from offlinekit.edits.rotations import WIDTHS
from offlinekit.fields import paths
from offlinekit.fields.meaning import CHANGED, RECORDED, Form, Origin, column_count, default_kind

Value = TypeVar("Value")

# The options that move or replace values in a way that version 1 did not record.
_MOVES = {
    "edit": ("slice", "delta", "rotation", "rot6d", "join", "rename", "pad"),
    "derive": ("attach", "compute"),
    "apply": ("made",),
}
# The switches of `derive` that make a field by no rule that is run again, and that field.
_DERIVED_ONCE = {
    "success_reward": "rewards",
    "delay_rewards": "rewards",
    "timesteps": "timesteps",
    "next_actions": "next_actions",
}
# DROID's reader stated no forms, but these units, which stay with a column wherever it is moved.
_DROID_MOTIONS = {
    "m": "absolute",
    "rad": "absolute",
    "fraction closed": "absolute",
    "rad/s": "per-second",
}


class HasRows(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...


def upgraded(stored: Json, arrays: Mapping[str, HasRows] | None = None) -> Json:
    """Return a manifest as the newest version has it. It need not list its fields.

    Args:
        stored: The manifest, of any version.
        arrays: The shape and dtype of each field.
    """
    if "format_version" in stored:
        return stored
    past = _past_of(stored["history"])
    sources = [_upgraded_source(source, past) for source in stored["sources"]]
    logs = _logs_of(stored, past)
    result = stored | {"format_version": FORMAT_VERSION, "sources": sources}
    result["edits"] = [{"sources": numbers, "steps": strict_json(edits)} for numbers, edits in logs]
    if past.shares.groups and past.sources == len(sources):
        result["shares"] = past.shares._asdict()
    if "fields" not in stored:
        return result

    effects = [_Effects(edits, [sources[number] for number in numbers]) for numbers, edits in logs]
    fields = []
    for entry in stored["fields"]:
        rows = (arrays or {}).get(entry["path"])
        fields.append(entry | _facts_of_field(entry, rows, past, effects))
    return result | {"fields": fields}


def _upgraded_source(stored: Json, past: "_Past") -> Json:
    details = dict(stored.get("details", {}))
    details.pop("rewards_changed", None)  # The edit log says so.
    if past.is_only_read and past.is_qlearning and not stored.get("skipped"):
        details[COUNTS_EMPTY_EPISODES] = True
    if past.splits:
        from offlinekit.checks.repeats import SPLITS  # The checks are slow to import.

        details[SPLITS] = [list(names) for names in dict.fromkeys(past.splits)]
    return stored | {"details": details}


# What the history tells


@dataclass
class _Past:
    """What is known of a dataset after some of the stages in its history.

    Attributes:
        origins: Of the fields that a stage derived, or that a user gave.
        lossy: By field, the lossy encoding that its frames were last given.
        splits: The names of the masks that each `mask --split` made.
        sources: How many there are.
        is_only_read: Whether no stage but `convert` has run.
        has_arithmetic: Whether `edit` has scaled, shifted or clipped.
        has_unrecorded_edits: Whether version 1, which had no edit log, forgot what was done.
    """

    origins: dict[str, Origin] = field(default_factory=dict)
    lossy: dict[str, str] = field(default_factory=dict)
    shares: Shares = field(default_factory=Shares)
    splits: list[tuple[str, ...]] = field(default_factory=list)
    sources: int = 1
    is_only_read: bool = True
    is_qlearning: bool = False
    has_arithmetic: bool = False
    has_unrecorded_edits: bool = False

    def follow(self, stage: str, options: Json) -> None:
        """Take in one more stage."""
        if stage != "convert":
            self.is_only_read = False
        if _moves_values(stage, options):
            self.has_unrecorded_edits = True
        match stage:
            case "convert" if "qlearning" in options:
                self.is_qlearning = True
            case "derive" | "apply":
                self._follow_new_values(options)
            case "edit":
                self._follow_edit(options)
            case "mask" if "split" in options:
                self.splits.append(tuple(options["split"]))
            case "encode":
                self.lossy |= dict.fromkeys(options["fields"], options["image_codec"])

    def _follow_new_values(self, options: Json) -> None:
        for key in ("attach", "compute", "made"):
            self.origins |= dict.fromkeys(options.get(key, ()), CHANGED)
        if self.origins.pop("episodes/source_weight", None):
            self.shares = Shares()  # A user's own weights balance nothing.
        for switch, path in _DERIVED_ONCE.items():
            if switch in options:
                self.origins[path] = CHANGED

        summed = list(options.get("to_go", ()))
        if "returns_to_go" in options:
            summed.append("rewards")
        discount = float(options.get("discount", 1.0))
        for path in summed:
            self.origins[derived.to_go_path(path)] = Origin(derived.TO_GO, path, discount)
        if "sample_weights" in options:
            rule = options["sample_weights"]
            temperature = options.get("temperature", derived.TEMPERATURE)
            self.origins["sample_weights"] = Origin(rule, "rewards", temperature)

    def _follow_edit(self, options: Json) -> None:
        if any(key in options for key in ("scale", "shift", "clip")):
            self.has_arithmetic = True
        names = options.get("rename", {})
        origins = {}
        for path, origin in self.origins.items():
            origins[_renamed(path, names)] = origin._replace(source=_renamed(origin.source, names))
        self.origins = origins
        self.lossy = {_renamed(path, names): codec for path, codec in self.lossy.items()}


def _past_of(history: Iterable[Json]) -> _Past:
    past = _Past()
    for entry in history:
        if "inputs" in entry:
            inputs = [_past_of(earlier) for earlier in entry["inputs"]]
            if "continues" in entry:
                # That input's history is all that came before this entry.
                inputs[entry["continues"]] = past
            past = _joined(inputs, is_balanced=bool(entry["options"].get("balance")))
        past.follow(entry["stage"], entry["options"])
    return past


def _joined(inputs: Sequence[_Past], *, is_balanced: bool) -> _Past:
    starts = tuple(accumulate((each.sources for each in inputs), initial=0))
    mixture = _Past(sources=starts[-1])
    groups = []
    for each, start in zip(inputs, starts, strict=False):
        mixture.splits += each.splits
        for group in each.shares.groups:
            groups.append(tuple(start + edge for edge in group))
        # A mixture forgot the arithmetic that was done to some of its inputs only.
        if each.has_unrecorded_edits or each.has_arithmetic:
            mixture.has_unrecorded_edits = True
    if is_balanced:
        mixture.shares = Shares((*groups, starts), are_fractions=True)
    else:
        mixture.shares = Shares(tuple(groups), len(inputs) == 1 and inputs[0].shares.are_fractions)

    for path in set().union(*(each.origins for each in inputs)):
        origins = [each.origins.get(path, RECORDED) for each in inputs]
        mixture.origins[path] = _unanimous(origins) or CHANGED
    for path in set().union(*(each.lossy for each in inputs)):
        codec = _unanimous(each.lossy[path] for each in inputs if path in each.lossy)
        if codec:
            mixture.lossy[path] = codec
    return mixture


def _renamed(path: str, names: Mapping[str, str]) -> str:
    """Return a field's path after `edit --rename`, whose old names may be groups or end in `?`."""
    for pattern, new in names.items():
        old = pattern.removesuffix("?")
        if paths.is_under(path, old):
            return new + path.removeprefix(old)
    return path


def _moves_values(stage: str, options: Json) -> bool:
    """Whether a stage moved or replaced observations or actions."""
    for option in _MOVES.get(stage, ()):
        given = options.get(option, ())
        pairs = given if isinstance(given, dict) else dict.fromkeys(given, "")
        for name, value in pairs.items():
            if option == "slice" and value == ":":
                continue
            if _may_reach_a_policy(name):
                return True
            if option == "rename" and _may_reach_a_policy(value):
                return True
    return False


def _may_reach_a_policy(pattern: str) -> bool:
    root = paths.root_of(pattern).partition("[")[0]
    return fnmatchcase("observations", root) or fnmatchcase("actions", root)


def _unanimous(values: Iterable[Value]) -> Value | None:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


# The edit log


def _logs_of(stored: Json, past: _Past) -> list[tuple[list[int], list[Edit]]]:
    """Return each log, after the numbers of the sources that have it."""
    transforms = [log.parse_transform(each) for each in stored["transforms"]]
    logs = []
    for numbers, edits in _stored_logs(stored, transforms, past):
        by_change = defaultdict(list)
        for number in numbers:
            details = stored["sources"][number].get("details", {})
            by_change[bool(details.get("rewards_changed"))].append(number)
        for are_rewards_changed, alike in by_change.items():
            own = list(edits)
            if are_rewards_changed and log.leaves_as_recorded(edits, "rewards"):
                own.append(Unrecorded("rewards", "`derive`, `apply` or a plug-in"))
            logs.append((alike, _ending_in(own, transforms)))
    return logs


def _stored_logs(
    stored: Json, transforms: list[Transform], past: _Past
) -> list[tuple[Sequence[int], list[Edit]]]:
    """A file stored no log if its transforms were all that it knew."""
    if "edits" not in stored:
        edits: list[Edit] = list(transforms)
        if past.has_unrecorded_edits:
            edits.insert(0, Unrecorded("", "a release of offlinekit that did not record its edits"))
        return [(range(len(stored["sources"])), edits)]
    return [(group["sources"], _with_undos(group["steps"])) for group in stored["edits"]]


def _with_undos(stored: Iterable[Json]) -> list[Edit]:
    """An undone normalization was stored as one more, by the method `inverse`."""
    edits: list[Edit] = []
    for edit in map(log.parse_edit, stored):
        if isinstance(edit, Affine) and edit.method == "inverse":
            chain = log.standing(edits)[edit.field]
            if chain and isinstance(chain[-1], Affine) and chain[-1].inverse() == edit:
                edit = Undo(edit.field, chain[-1])
        edits.append(edit)
    return edits


def _ending_in(edits: list[Edit], transforms: list[Transform]) -> list[Edit]:
    """Return a log from which the very transforms that the file stores are read off."""
    wanted: log.Standing = defaultdict(list)
    for step in transforms:
        if not isinstance(step, Absorbing):
            wanted[step.field].append(step)
    found = log.standing(edits)
    unlike = [path for path in {**wanted, **found} if wanted[path] != found[path]]
    return [*edits, *(log.Restated(path, tuple(wanted[path])) for path in unlike)]


# What each field means


@dataclass
class _Effect:
    """What one log did to a field.

    Attributes:
        is_changed: Whether its values are no longer the source's own.
        is_reshaped: Whether more than arithmetic was done to it.
        is_filled: Whether it is all padding.
        is_flipped: Whether its pictures are now the other way up.
        forms: By column, those that edits gave. A column of padding has None.
    """

    is_changed: bool = False
    is_reshaped: bool = False
    is_filled: bool = False
    is_flipped: bool = False
    forms: dict[int, Form | None] = field(default_factory=dict)

    def form_of(self, column: int) -> Form | None:
        return None if self.is_filled else self.forms.get(column, Form())


class _Effects:
    """What one log did to each field of the sources that have it."""

    def __init__(self, edits: Iterable[Edit], sources: Sequence[Json]) -> None:
        self.sources = sources
        self.is_droid = all(source["format"] == "droid" for source in sources)
        self.is_unknown = False
        self.of_field: defaultdict[str, _Effect] = defaultdict(_Effect)
        for edit in edits:
            self._follow(edit)

    def _follow(self, edit: Edit) -> None:
        match edit:
            case log.Restated():
                return
            case Rename():
                moving = [self.of_field.pop(old, _Effect()) for old in edit.old]
                self.of_field.update(zip(edit.new, moving, strict=True))
                return
            case Unrecorded() if not edit.field:
                self.is_unknown = True
                return
            case Unrecorded():
                self.of_field[edit.field] = _Effect()
            case Fill():
                self.of_field[edit.field] = _Effect(is_filled=True)
            case Join():
                self.of_field[edit.field] = _Effect(forms=self._joint_forms(edit))
        effect = self.of_field[edit.field]
        effect.is_changed = True
        if not isinstance(edit, Affine | Undo | Cast | Unrecorded | Absorbing):
            effect.is_reshaped = True
        if isinstance(edit, Flip) and edit.direction != "horizontal":
            effect.is_flipped = not effect.is_flipped
        effect.forms = _forms_after(edit, effect.forms)

    def _joint_forms(self, join: Join) -> dict[int, Form | None]:
        forms = {}
        for path, start in zip(join.parts, join.starts, strict=False):
            part = self.of_field.pop(path, _Effect())
            for column, form in part.forms.items():
                forms[start + column] = form
        return forms


def _forms_after(edit: Edit, before: dict[int, Form | None]) -> dict[int, Form | None]:
    if isinstance(edit, Relative):
        change = Form(motion="per-step" if edit.state == edit.field else "from-state")
        return before | {i: (before.get(i) or Form()).updated(change) for i in edit.columns}
    if not isinstance(edit, Reshaping):
        return before
    after = {}
    for new, old in enumerate(edit.old_columns):
        if old in before:
            after[new] = before[old]
        elif old is None and isinstance(edit, Pad):
            after[new] = None
    if isinstance(edit, Rotate):
        axes = edit.euler if "euler" in (edit.source, edit.target) else ""
        motion = (before.get(edit.first) or Form()).motion
        made = range(edit.first, edit.first + WIDTHS[edit.target])
        after |= dict.fromkeys(made, Form(edit.target, motion, axes))
    return after


def _facts_of_field(
    entry: Json, rows: HasRows | None, past: _Past, logs: Sequence[_Effects]
) -> Json:
    """Return the keys that a field's entry gains."""
    path = entry["path"]
    facts: Json = {}
    origin = _origin_of(path, past, logs)
    if origin != RECORDED:
        facts["origin"] = origin._asdict()
    if path in past.lossy:
        facts["lossy"] = past.lossy[path]
    if entry.get("kind") == "image":
        is_upright = _is_upright(path, logs)
        if is_upright is not None:
            facts["upright"] = is_upright
    if rows is None:
        return facts

    # Every field had a kind. It was stated only if the shape does not give it.
    if entry["kind"] != default_kind(rows.shape[1:], rows.dtype):
        facts["kind_is_stated"] = True
    forms = _forms_of(entry, column_count(rows.shape[1:]), logs)
    if any(forms):
        facts["forms"] = forms
    return facts


def _origin_of(path: str, past: _Past, logs: Sequence[_Effects]) -> Origin:
    if path in paths.END_MARKS:
        return RECORDED
    effects = [each.of_field[path] for each in logs]
    origin = past.origins.get(path) or past.origins.get(paths.root_of(path), RECORDED)
    # Arithmetic on a derived field is done to its new values too, so it keeps its rule.
    if origin.is_derived and not any(effect.is_reshaped for effect in effects):
        return origin
    is_changed = any(effect.is_changed for effect in effects)
    if origin != RECORDED or is_changed or any(each.is_unknown for each in logs):
        return CHANGED
    return RECORDED


def _forms_of(entry: Json, width: int, logs: Sequence[_Effects]) -> list[str]:
    """Return the form of each column: what its unit says, and what all the logs made of it."""
    effects = [each.of_field[entry["path"]] for each in logs]
    units = entry.get("units") or ""
    if not units and not any(effect.forms for effect in effects):
        return []
    names = entry.get("names")
    is_droid = all(each.is_droid for each in logs)
    forms = []
    for column in range(width):
        unit = units if isinstance(units, str) else units[column]
        form = Form(motion="per-step" if unit.endswith("/step") else "")
        if is_droid and unit in _DROID_MOTIONS:
            form = Form(motion=_DROID_MOTIONS[unit])
            if unit == "rad" and names and names[column].endswith(("roll", "pitch", "yaw")):
                form = Form("euler", "absolute", "xyz")
        made = [effect.form_of(column) for effect in effects]
        agreed = _unanimous(each for each in made if each is not None)
        forms.append(str(form.updated(agreed) if agreed else form))
    return forms


def _is_upright(path: str, logs: Sequence[_Effects]) -> bool | None:
    """Return whether a camera's pictures are the right way up, if all the sources say the same."""
    ways: list[bool | None] = []
    for each in logs:
        for source in each.sources:
            stated = source["details"].get("conventions", {}).values()
            if "upright" in stated or "upside down" in stated:
                ways.append(("upright" in stated) != each.of_field[path].is_flipped)
            else:
                ways.append(None)
    return _unanimous(ways)
