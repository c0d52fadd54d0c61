"""`info`: what a dataset holds, as a whole or episode by episode."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from typing import Literal, overload

import numpy as np

from offlinekit import io
from offlinekit.base.messages import listing
from offlinekit.base.types import TEXT, BoolArray, FloatArray, IndexArray, Json, strict_json
from offlinekit.checks import findings_in
from offlinekit.checks.finding import file_of, type_name
from offlinekit.dataset import derived, timing
from offlinekit.dataset.dataset import Dataset, End
from offlinekit.dataset.pieces import Wholes
from offlinekit.dataset.reduce import has_rewards, real_lengths, terminated
from offlinekit.fields.field import Field, dtype_name
from offlinekit.fields.meaning import RECORDED, Form, Meaning, Origin
from offlinekit.measure.columns import spread
from offlinekit.measure.variables import Variables

_MOST_BINS = 10
STREAM_HEADINGS = (
    *("source", "stream", "field", "rate", "mean age", "largest age"),
    *("dropped", "repeated", "too old"),
)


@overload
def info(dataset: io.Data, *, episodes: Literal[False] = False) -> Json: ...
@overload
def info(dataset: io.Data, *, episodes: Literal[True]) -> list[Json]: ...
def info(dataset: io.Data, *, episodes: bool = False) -> Json | list[Json]:
    """Return what `offlinekit info --json` prints: fields, episodes, returns, masks and history.

    Args:
        dataset: A dataset, a path or an id.
        episodes: Return a row for each episode: its file, length, return, success, instruction
            and the codes of its findings. That reads all the data, as `check` does.
    """
    opened = io.open(dataset)
    Wholes(opened).note_pieces()
    if not episodes:
        return _summary(opened)
    findings = (finding.to_json(None) for finding in findings_in(opened))
    return episode_table(opened, findings, np.arange(opened.episodes))


def episode_table(dataset: Dataset, findings: Iterable[Json], episodes: IndexArray) -> list[Json]:
    """Return a row for each of these episodes. What is not known is None."""
    codes: dict[int, dict[str, None]] = {}
    for finding in findings:
        for episode in finding["episodes"]:
            codes.setdefault(episode, {})[finding["code"]] = None
    lengths = real_lengths(dataset)
    successes, texts = _successes(dataset), _instructions(dataset)
    returns = np.full(dataset.episodes, None)
    known = has_return(dataset)
    if known.any():
        returns[known] = dataset.returns[known]
    rows: list[Json] = strict_json(
        [
            {
                "episode": episode,
                "file": file_of(dataset, episode),
                "length": lengths[episode],
                "return": returns[episode],
                "success": successes[episode],
                "instruction": texts[episode],
                "findings": list(codes.get(episode, ())),
            }
            for episode in episodes.tolist()
        ]
    )
    return rows


def has_return(dataset: Dataset) -> BoolArray:
    """Per episode: whether its rewards add up to a return. Independent transitions have none."""
    if "rewards" not in dataset or dataset.is_independent:
        return np.zeros(dataset.episodes, bool)
    return has_rewards(dataset)


def stream_rows(sources: Iterable[Json]) -> list[tuple[str, ...]]:
    """Return a row under `STREAM_HEADINGS` for each stream that these sources were aligned from."""
    rows = []
    for source in sources:
        for each in source["details"].get("streams", ()):
            ages = (f"{1000 * each[key]:,.1f} ms" for key in ("mean_age", "largest_age"))
            counts = (f"{each[key]:,}" for key in ("dropped", "repeated", "too_old"))
            names = source["name"], each["stream"], each["field"]
            rows.append((*names, f"{each['rate']:g} Hz", *ages, *counts))
    return rows


def meaning_text(meaning: Meaning) -> str:
    """Return what is stated beyond names and units: `columns 0 to 2 from-state; changed`."""
    facts = [_forms_text(meaning.forms) if meaning.forms else ""]
    if meaning.timing:
        facts.append(f"taken {meaning.timing} the action")
    if meaning.upright is not None:
        facts.append("upright" if meaning.upright else "upside down")
    if meaning.lossy:
        facts.append(f"encoded as {meaning.lossy}")
    if meaning.origin != RECORDED:
        facts.append(origin_text(meaning.origin))
    return "; ".join(filter(None, facts))


def origin_text(origin: Origin) -> str:
    if not origin.is_derived:
        return origin.rule
    if origin.rule == derived.TO_GO:
        return f"sums to go of {origin.source} at the discount {origin.setting}"
    return f"weights by {origin.rule} at the temperature {origin.setting}"


def _forms_text(forms: tuple[Form, ...]) -> str:
    if len(set(forms)) == 1:
        return str(forms[0])
    texts = []
    for form, alike in groupby(range(len(forms)), forms.__getitem__):
        first, *others = alike
        columns = f"columns {first} to {others[-1]}" if others else f"column {first}"
        if str(form):
            texts.append(f"{columns} {form}")
    return listing(texts)


def _successes(dataset: Dataset) -> list[bool | None]:
    """Per episode: whether it succeeded, by its column or else its infos."""
    if "success" not in dataset.columns and not timing.success_path(dataset):
        return [None] * dataset.episodes
    found = Variables(dataset).per_episode("success", "info")
    is_missing = np.broadcast_to(found.missing, dataset.episodes).tolist()
    return [None if m else bool(each) for m, each in zip(is_missing, found.values, strict=True)]


def _instructions(dataset: Dataset) -> list[str | None]:
    """Per episode: its language instruction, or else the name of its task."""
    texts = np.full(dataset.episodes, None)
    for name in ("task", "language"):
        column = dataset.columns.get(name)
        if column is not None and column.dtype == TEXT and column.ndim == 1:
            texts = np.where(column != "", column, texts)
    result: list[str | None] = texts.tolist()
    return result


def _summary(dataset: Dataset) -> Json:
    """Describe a dataset, reading nothing per step but its rewards, flags and masks."""
    rewarded = has_return(dataset)
    returns = dataset.returns[rewarded] if rewarded.any() else None
    known = [success for success in _successes(dataset) if success is not None]
    result: Json = strict_json(
        {
            "steps": dataset.steps,
            "episodes": dataset.episodes,
            "independent": dataset.is_independent,
            "success": {"episodes": sum(known), "known": len(known)} if known else None,
            "tasks": dict(Counter(filter(None, _instructions(dataset))).most_common()),
            "fields": {path: _field(dataset, path) for path in dataset.fields},
            "ends": _ends(dataset),
            "over_limit": _over_limit(dataset),
            "lengths": spread(real_lengths(dataset)),
            "returns": None if returns is None else spread(returns),
            "returns_histogram": None if returns is None else _histogram(returns),
            "normalized_scores": None if returns is None else _scores(dataset, rewarded),
            "columns": {
                name: {
                    "shape": column.shape[1:],
                    "dtype": dtype_name(column.dtype),
                    "missing": np.sum(dataset.missing.get(name, 0)),
                }
                for name, column in dataset.columns.items()
            },
            "experts": np.sum(dataset.columns["expert"]) if "expert" in dataset.columns else None,
            "masks": _masks(dataset),
            "metadata": list(dataset.metadata),
            **dataset.manifest.to_json(),
            "spaces": dataset.spaces,
        }
    )
    counts = np.bincount(dataset.columns["source"], minlength=len(result["sources"]))
    for source, count in zip(result["sources"], counts.tolist(), strict=True):
        source["episodes"] = count
    return result


def _field(dataset: Dataset, path: str) -> Json:
    field, meaning = dataset[path], dataset[path].description
    summary = {
        "shape": field.row_shape,
        "dtype": type_name(field),
        "kind": field.kind,
        "finals": dataset.has_final([path]).sum(),
    }
    stated = meaning.to_json()
    for key in ("names", "units", "timing", "forms", "origin", "upright", "lossy"):
        if key in stated:
            summary[key] = stated[key]
    if field.encoding:
        summary["encoding"] = field.encoding
    if dataset.variable(path).real is not None:
        summary["padded"] = True
    return summary


def _ends(dataset: Dataset) -> Json:
    is_terminal = terminated(dataset)
    causes = np.bincount(dataset.columns["end"], minlength=len(End))
    return {
        "terminal": is_terminal.sum(),
        "timeout": (~is_terminal).sum(),
        "causes": {end.name.lower(): causes[end] for end in End},
        "final_known": dataset.has_final().sum(),
    }


def _over_limit(dataset: Dataset) -> int:
    limits = np.array([source.step_limit or np.inf for source in dataset.manifest.sources])
    return int((real_lengths(dataset) > limits[dataset.columns["source"]]).sum())


def _masks(dataset: Dataset) -> Json:
    return {
        "episodes": {
            name: {"episodes": mask.sum(), "steps": dataset.lengths[mask].sum()}
            for name, mask in dataset.episode_masks.items()
        },
        "steps": {name: {"steps": true_count(mask)} for name, mask in dataset.step_masks.items()},
    }


def true_count(mask: Field) -> int:
    return sum(int(block.sum()) for block in mask.blocks())


def _histogram(values: FloatArray) -> Json | None:
    """Return the edges and counts of up to ten equal bins; None if the values hardly differ."""
    finite = values[np.isfinite(values)]
    if len(finite) == 0 or np.isclose(finite.min(), finite.max(), rtol=1e-9, atol=1e-300):
        return None
    counts, edges = np.histogram(finite, min(_MOST_BINS, len(finite)))
    return {"edges": edges, "counts": counts}


def _scores(dataset: Dataset, rewarded: BoolArray) -> Json | None:
    """D4RL's 0-100 scores, if every source has references and the rewards are still its own."""
    references = [(s.ref_min_score, s.ref_max_score) for s in dataset.manifest.sources]
    low, high = np.array(references, np.float64)[dataset.columns["source"][rewarded]].T
    if not (high > low).all() or not dataset.manifest.rewards_are_original:
        return None
    return spread(100 * (dataset.returns[rewarded] - low) / (high - low))
