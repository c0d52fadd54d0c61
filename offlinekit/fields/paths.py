"""Field paths such as `observations/robot_state/joint_positions`, and patterns over them."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from offlinekit.base.messages import DataError, UsageError, suggestion

# The fields that say why an episode ends, and those that `derive` works out from others.
FLAGS = ("terminals", "timeouts")
END_MARKS = (*FLAGS, "absorbing")
DERIVED = ("returns_to_go", "sample_weights", "timesteps", "next_actions")
# Every per-step field lives at or under one of these, and fields are listed in this order.
ROOTS = ("observations", "actions", "rewards", *END_MARKS, *DERIVED, "infos")
# Under this group, each field that `mix --pad` filled has a mask of the values that are real.
REAL = "infos/real/"


def root_of(path: str) -> str:
    """Return the first component: `infos` for `infos/qpos`."""
    return path.partition("/")[0]


def is_under(path: str, group: str) -> bool:
    """Whether `path` is `group` itself or lies inside it."""
    return path == group or path.startswith(group + "/")


def under(paths: Iterable[str], group: str) -> list[str]:
    """Return the paths that are `group` or lie inside it."""
    return [path for path in paths if is_under(path, group)]


def matches(path: str, pattern: str) -> bool:
    """Whether a name, group or glob covers `path`. A `*` also matches slashes; `a|b` is either."""
    if "|" in pattern and any(matches(path, each) for each in pattern.split("|")):
        return True
    pattern = pattern.strip("/")
    return is_under(path, pattern) or any(
        fnmatchcase(path, glob) for glob in (pattern, f"{pattern}/*")
    )


def matching(paths: Iterable[str], pattern: str, where: str) -> list[str]:
    """Return the paths that `pattern` covers. Covering none is an error: it is surely a typo."""
    known = list(paths)
    found = [path for path in known if matches(path, pattern)]
    if found:
        return found
    raise DataError(f"{where}: no field matches {pattern!r}. {suggestion(pattern, known)}")


def is_kept(path: str, keep: Sequence[str], drop: Sequence[str]) -> bool:
    """Whether a field passes `--keep` and `--drop`. The marks of episode ends always do."""
    kept = not keep or any(matches(path, pattern) for pattern in keep)
    return path in END_MARKS or (kept and not any(matches(path, pattern) for pattern in drop))


def choose(paths: Iterable[str], keep: Sequence[str], drop: Sequence[str], where: str) -> list[str]:
    """Return the fields that are kept, having checked that each pattern matches something."""
    known = list(paths)
    for pattern in (*keep, *drop):
        matching(known, pattern, where)
    return [path for path in known if is_kept(path, keep, drop)]


def escape(key: object) -> str:
    """Turn any key of a source into one path component, which cannot climb out of its group.

    `a/b` becomes `a%2Fb`, `..` becomes `%2E%2E`, and the empty key `%`. A `%` is itself escaped
    only where it could be mistaken for one of those, so `top 5% runs` stays as it is.
    """
    text = re.sub(r"%(?=2F|2E|25|00|$)", "%25", str(key))
    if text == "":
        return "%"
    if text in (".", ".."):
        return text.replace(".", "%2E")
    return text.replace("/", "%2F").replace("\0", "%00")


def unescape(component: str) -> str:
    """Undo `escape`."""
    if component == "%":
        return ""
    return re.sub(r"%(2F|2E|25|00)", lambda match: chr(int(match[1], 16)), component)


def natural_key(name: str) -> list[tuple[str, int]]:
    """A sort key that puts `episode_2` before `episode_10`."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d{0,18})", name)]


def require_plain_name(name: str, what: str) -> None:
    """Refuse a user's name for a mask or the like that is not a single path component."""
    if name in ("", ".", "..") or "/" in name or not name.isprintable():
        raise UsageError(f"{name!r} cannot name a {what}. Use printable text with no slash.")


def require_field_name(path: str) -> None:
    """Refuse a user's name for a field that the canonical file has no place for."""
    root, *inner = path.split("/")
    groups = ("observations", "actions", "next_actions", "infos")
    if root not in ROOTS or root in END_MARKS or (inner and root not in groups):
        raise UsageError(
            f"{path!r} cannot name a field. Use rewards, or a name at or under observations, "
            f"actions or infos, such as infos/{escape(path)}."
        )
    for name in inner:
        require_plain_name(name, "field")


def clash(paths: Iterable[str]) -> str | None:
    """Return a path that is both an array and a group, as `a` is among `a` and `a/b`; or None."""
    known = set(paths)
    for path in sorted(known):
        parts = path.split("/")
        for depth in range(1, len(parts)):
            group = "/".join(parts[:depth])
            if group in known:
                return group
    return None
