"""Writes a robomimic file."""

import re
from collections.abc import Mapping
from itertools import chain, pairwise

import numpy as np

from offlinekit.base.messages import DataError, Message, Setting, UsageError, counted, listing, log
from offlinekit.base.types import Json, PathLike
from offlinekit.dataset.dataset import Dataset, Final
from offlinekit.dataset.join import source_metadata
from offlinekit.edits import log as edit_log
from offlinekit.edits.edit import side_by_side
from offlinekit.fields import paths, views
from offlinekit.fields.field import Field
from offlinekit.fields.meaning import RECORDED
from offlinekit.formats import export, seal
from offlinekit.formats.export import with_column
from offlinekit.formats.format import LeftOut, Written
from offlinekit.formats.groups import Member, write_episodes
from offlinekit.formats.robomimic import attributes, simulators
from offlinekit.formats.robomimic.layout import ANNOTATIONS, DEMO_NAME, FLAT, OWN_NAMES
from offlinekit.storage.hdf5.writer import NewGroup, hdf5_output
from offlinekit.storage.outputs import atomic_file

# A command of 1 is often stored a rounding error above it.
_LARGEST_ACTION = 1 + 1e-6


def write_file(
    dataset: Dataset,
    target: PathLike,
    compression: str,
    carried: Mapping[str, str],
    *,
    exclude_next_obs: bool,
) -> Written:
    _require_one_quaternion_order(dataset)
    came_without_actions = _native_layout(dataset).get("actions") == "action_dict"
    parts = [path for path in dataset.paths("actions") if dataset[path].is_numeric]
    if came_without_actions and len(parts) > 1:
        carried = {"actions": "", **carried}
    elif "actions" not in carried:
        export.require_one(dataset, "actions", parts)
    members = _with_carried(_members(dataset, exclude_next_obs), dataset, carried)
    followed = {member.after: member.field for member in members if member.after}
    has_next = export.has_next(dataset, export.paths_of(dataset, followed).values())
    if has_next is not None and export.HAS_NEXT not in (*_names_of(members), *carried):
        members.append(Member(has_next, export.HAS_NEXT))
    names = _demo_names(dataset)
    columns, lost_columns = attributes.attribute_names(dataset)
    largest_action = 0.0
    with (
        atomic_file(target, dataset.inputs, is_ours=seal.is_unchanged) as file,
        hdf5_output(file, compression) as out,
    ):
        demos = write_episodes(out, dataset, "data", names, members, compression)
        for episode, (demo, rows) in enumerate(demos):
            _write_columns(demo, dataset, episode, columns)
            if "actions" in rows:
                largest_action = max(largest_action, np.abs(rows["actions"]).max(initial=0))
        attributes.write_metadata(out, dataset)
        for name, mask in sorted(dataset.episode_masks.items()):
            # robomimic decodes these, so they must come back as bytes.
            out.write_array(f"mask/{name}", np.array(names, "S")[mask])
    _report(dataset, members, carried)
    if largest_action > _LARGEST_ACTION:
        log.info(
            Message(
                "The actions reach {size:.6g} in size, and robomimic expects -1 to 1. Have its "
                "action_config scale them, or use {normalize} first.",
                size=largest_action,
                normalize=Setting("field", {"actions": "min-max"}, stage="normalize"),
            )
        )
    written = [member.final for member in members]
    has_next_obs = any(member.after and member.before for member in members)
    lost_finals = []
    for path, final in dataset.finals.items():
        is_held = has_next_obs if paths.is_under(path, "observations") else final in written
        if not is_held:
            lost_finals.append(path)
    own_paths, derived = _paths_read_back(dataset, members, carried)
    return Written(own_paths, derived, LeftOut(finals=lost_finals, columns=lost_columns))


def _paths_read_back(
    dataset: Dataset, members: list[Member], carried: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """Return the field that each of the reader's paths holds, and those that only repeat others."""
    names = [member.names[0] for member in members]
    is_flat = paths.under(names, "obs") == [f"obs/{FLAT}"]
    own_paths: dict[str, str] = {}
    derived = []
    for name, member in zip(names, members, strict=True):
        if paths.is_under(name, "obs") and not _is_annotation(name):
            stored = "observations" if is_flat else name.replace("obs", "observations", 1)
        else:
            stored = name if name in ("actions", "rewards") else f"infos/{name}"
        path = export.paths_of(dataset, {name: member.field}).get(name)
        is_chosen = any(paths.is_under(name, each) for each in carried)
        if path and (is_chosen or path not in own_paths.values()):
            own_paths[stored] = path
        elif not is_chosen:
            derived.append(stored)
    return own_paths, derived


def _require_one_quaternion_order(dataset: Dataset) -> None:
    """Isaac Lab also keeps quaternions where no field's meaning shows them, as in `obs/object`."""
    if not (_native_layout(dataset) and simulators.is_isaac_lab(dataset)):
        return
    names = {}
    for source in export.used_sources(dataset):
        order = simulators.quaternion_order(source_metadata(dataset, source))
        names[order] = dataset.manifest.sources[source].name
    if "wxyz" in names and "xyzw" in names:
        raise DataError(
            f"Isaac Lab's quaternions are (w, x, y, z) in {names['wxyz']} but (x, y, z, w) in "
            f"{names['xyzw']}, and one file can state only one order. Export them apart."
        )


def _native_layout(dataset: Dataset) -> Json:
    """Return what the reader noted of the layout, if all the sources are robomimic files.

    Such a dataset goes back as it came, for the sake of the tools that wrote it.
    """
    sources = dataset.manifest.sources
    return sources[0].details if all(source.format == "robomimic" for source in sources) else {}


def _demo_names(dataset: Dataset) -> list[str]:
    """A whole file keeps its names. Any other dataset is numbered from 0."""
    if _native_layout(dataset).get("demos") == dataset.episodes and DEMO_NAME in dataset.columns:
        names: list[str] = dataset.columns[DEMO_NAME].tolist()
        matches = (re.fullmatch(r"demo_([0-9]{1,18})", name) for name in names)
        numbers = [int(match[1]) for match in matches if match]
        if len(numbers) == len(names) and all(a < b for a, b in pairwise(numbers)):
            return names
    return [f"demo_{number}" for number in range(dataset.episodes)]


def observation_keys(dataset: Dataset) -> dict[str, str]:
    """Return each observation's key in `obs`.

    robomimic cannot cache a key with a slash, so only a file that came nested goes back nested.
    """
    came_as_obs = _native_layout(dataset).get("observations") in ("obs", f"obs/{FLAT}")
    separator = "/" if came_as_obs else "_"
    taken: list[str] = []
    keys = {}
    for path in dataset.paths("observations"):
        inner = path.split("/")[1:]
        keys[path] = _claim(separator.join(inner) or FLAT, taken)
    return keys


def action_arrays(fields: Mapping[str, Field]) -> dict[str, Field]:
    """Return `actions`, and for a group of actions also each one in `action_dict`."""
    actions = {path: with_column(fields[path]) for path in paths.under(fields, "actions")}
    arrays = {path.replace("actions/", "action_dict/", 1): field for path, field in actions.items()}
    numeric = [field for field in actions.values() if field.is_numeric]
    if numeric and "actions" not in arrays:
        arrays["actions"] = views.Mapped(side_by_side, *numeric)
    return arrays


def _members(dataset: Dataset, exclude_next_obs: bool) -> list[Member]:
    members = _observations(dataset, exclude_next_obs)
    members += [_plain(field, name) for name, field in action_arrays(dataset.fields).items()]
    if "rewards" in dataset:
        members.append(Member(dataset["rewards"], "rewards"))
    members.append(Member(views.cast(dataset["terminals"], np.int64), "dones"))

    taken = _names_of(members)
    is_native = bool(_native_layout(dataset))
    for path, field in dataset.fields.items():
        if paths.root_of(path) in (*OWN_NAMES, "timeouts"):
            continue
        name = _claim(_name_of_extra(dataset, path), taken)
        if is_native and dataset.has_final([path]).all():
            members.append(Member(field, whole=name, final=dataset.finals[path]))
        else:
            members.append(Member(field, name))
    return members


def _names_of(members: list[Member]) -> list[str]:
    return list(chain.from_iterable(member.names for member in members))


def _name_of_extra(dataset: Dataset, path: str) -> str:
    """An info lies directly in the demo, unless robomimic would take it for something else."""
    name = path.removeprefix("infos/")
    if _is_annotation(name) and _native_layout(dataset):
        return name
    if paths.root_of(name) in OWN_NAMES.values():
        return path
    if paths.root_of(name) == "states" and not _is_as_recorded(dataset, path):
        return path
    return name


def _is_annotation(name: str) -> bool:
    return any(paths.is_under(name, group) for group in ANNOTATIONS)


def _is_as_recorded(dataset: Dataset, path: str) -> bool:
    """A simulator can be reset only to the values that it gave, under the names that it gave."""
    if dataset[path].description.origin != RECORDED:
        return False
    return all(edit_log.leaves_as_recorded(edits, path) for edits in dataset.manifest.logs)


def _with_carried(own: list[Member], dataset: Dataset, carried: Mapping[str, str]) -> list[Member]:
    """Apply `--field`, whose names are those in a demo. `next_obs` follows `obs`."""
    if any(paths.is_under(name, "next_obs") for name in carried):
        raise UsageError(
            "{field} cannot name next_obs. Name obs, or use {exclude}.",
            field=Setting("field"),
            exclude=Setting("exclude_next_obs", True),
        )
    more = export.carried_fields(dataset, carried)
    if "obs" in more:
        more[f"obs/{FLAT}"] = more.pop("obs")
    members = {member.names[0]: member for member in own}
    fields = {name: member.field for name, member in members.items()}
    kept = export.with_carried(fields, carried, more, dataset.name)
    has_next = any(member.after and member.before for member in own)
    finals = {id(dataset[path]): final for path, final in dataset.finals.items()}
    for name, field in more.items():
        if paths.is_under(name, "obs"):
            key = name.removeprefix("obs/")
            members[name] = _observation(field, finals.get(id(field)), key, has_next=has_next)
        else:
            members[name] = _plain(with_column(field) if name == "actions" else field, name)
    return [members[name] for name in kept]


def _plain(field: Field, name: str) -> Member:
    return Member(field, name, is_returned=name == "actions" and field.dtype.kind == "f")


def _observation(field: Field, final: Final | None, key: str, *, has_next: bool) -> Member:
    as_column = final and Final(with_column(final.values), final.known)
    after = f"next_obs/{key}" if has_next else None
    return Member(with_column(field), f"obs/{key}", after, final=as_column)


def _observations(dataset: Dataset, exclude_next_obs: bool) -> list[Member]:
    native, keys = _native_layout(dataset), observation_keys(dataset)
    sources = dataset.manifest.sources
    were_states = bool(native) and all(s.details.get("observations") == "states" for s in sources)
    has_finals = any(dataset.has_final([path]).any() for path in keys)
    came_without_next = native and not (native.get("has_next_obs") or were_states or has_finals)
    has_next = not (exclude_next_obs or came_without_next)
    are_states = were_states and all(_is_as_recorded(dataset, path) for path in keys)
    members = []
    for path, key in keys.items():
        field, final = dataset[path], dataset.finals.get(path)
        members.append(_observation(field, final, key, has_next=has_next))
        if are_states:
            members.append(_states(field, final, path.replace("observations", "states", 1), native))
    renamed = [
        f"obs/{key}" for path, key in keys.items() if path.partition("/")[2] not in ("", key)
    ]
    if renamed:
        log.info(f"robomimic needs flat observation names: they are {listing(renamed, 4)}.")
    return members


def _states(field: Field, final: Final | None, name: str, native: Json) -> Member:
    if native.get("states_after_steps"):
        return Member(field, after=name, final=final)
    if final and final.known.all():
        return Member(field, whole=name, final=final)
    return Member(field, name)


def _claim(name: str, taken: list[str]) -> str:
    """Return a name like this one that is not taken, nor inside or above one that is; take it."""
    while any(paths.is_under(name, other) or paths.is_under(other, name) for other in taken):
        name = name.replace("/", "_", 1) if "/" in name else f"{name}_"
    taken.append(name)
    return name


def _write_columns(
    demo: NewGroup, dataset: Dataset, episode: int, columns: Mapping[str, str]
) -> None:
    """Columns become attributes, unless they came from arrays of a demo."""
    demo.set_attribute("num_samples", int(dataset.lengths[episode]))
    arrays = _native_layout(dataset).get("value_arrays", ())
    for name, column in columns.items():
        if column in dataset.missing and dataset.missing[column][episode]:
            continue
        value = attributes.attribute_value(name, column, dataset.columns[column][episode])
        group, _, inner = name.rpartition("/")
        if name in arrays:
            demo.set_array(name, value)
        elif group == "datagen_info":
            demo.set_attribute(paths.unescape(inner), value, of=group)
        else:
            demo.set_attribute(paths.unescape(name), value)


def _report(dataset: Dataset, members: list[Member], carried: Mapping[str, str]) -> None:
    last = dataset.last_rows
    cut = int((dataset["timeouts"].take(last) & ~dataset["terminals"].take(last)).sum())
    if cut:
        log.info(
            f"robomimic has no timeouts: `dones` marks terminal states only, so it stays 0 at the "
            f"end of {counted(cut, 'episode')}."
        )
    named = [*_names_of(members), *carried]
    absent = [name for name in ("actions", "rewards") if name not in named]
    if absent:
        log.info(
            f"There are no {' or '.join(absent)} to write. Leave them out of robomimic's "
            "dataset_keys, or it fills in zeros."
        )
