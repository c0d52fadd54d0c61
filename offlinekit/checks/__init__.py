"""What can be wrong with a dataset's values and episodes, for `check` and `clean`."""

from collections.abc import Callable, Collection, Iterator
from functools import cache, partial

from offlinekit.base import runner
from offlinekit.base.messages import DataError
from offlinekit.checks import ends, frozen, motion, repeats, values
from offlinekit.checks.finding import Finding, attempt
from offlinekit.checks.values import Peers
from offlinekit.dataset.dataset import Dataset
from offlinekit.fields import paths
from offlinekit.fields.field import ArrayField
from offlinekit.fields.views import Described
from offlinekit.storage.blocks import read_whole

# A larger dataset is read in stretches so long that reading again costs no more than holding it.
_MOST_LOADED_BYTES = 48 << 20

# Each search, with the codes that it gives.
_OF_DATASET = (
    (ends.misplaced_flags, {"broken-format"}),
    (values.bad_values, {"not-finite", "unreadable"}),
    (values.text_observations, {"text-observations"}),
    (values.constant_columns, {"constant-column"}),
    (values.actions_out_of_space, {"action-out-of-space"}),
    (repeats.repeats, {"duplicate-episodes", "split-leak"}),
)
# These say nothing of independent transitions, and neither do the next.
_OF_EPISODES = (
    (ends.doubtful_resets, {"state-jump", "no-reset"}),
    (ends.time_limit_terminals, {"time-limit-terminal"}),
    (ends.over_limit, {"over-limit"}),
    (ends.unflagged_tails, {"unflagged-tail"}),
)
# These set each episode against its peers.
_AMONG_PEERS = (
    (frozen.cameras, {"black-camera", "frozen-camera", "unreadable"}),
    (frozen.values, {"frozen-values"}),
    (motion.spikes, {"spike"}),
    (motion.stale_first_rows, {"stale-first-observation"}),
    (motion.time_gaps, {"time-gap"}),
    (motion.lags, {"action-lag"}),
    (ends.short_episodes, {"short-episode"}),
)


def findings_in(dataset: Dataset, ignore: Collection[str] = ()) -> Iterator[Finding]:
    """Run the searches, and yield what they find but for the codes in `ignore`."""
    dataset = _in_memory(dataset)
    groups = cache(partial(Peers.groups_of, dataset))

    def among_peers(search: Callable[[Peers], Iterator[Finding]]) -> Iterator[Finding]:
        for peers in groups():
            yield from attempt(partial(search, peers), "unreadable")

    searches = [(partial(search, dataset), codes) for search, codes in _OF_DATASET]
    if not dataset.is_independent:
        searches += [(partial(search, dataset), codes) for search, codes in _OF_EPISODES]
        searches += [(partial(among_peers, search), codes) for search, codes in _AMONG_PEERS]
    for search, codes in searches:
        if codes.issubset(ignore):
            continue
        for finding in attempt(search, "unreadable"):
            if finding.code not in ignore:
                yield finding


def _in_memory(dataset: Dataset) -> Dataset:
    """Load the numbers that most searches pass over, if they are few, so they are read once."""
    fields = {
        path: field
        for path, field in dataset.fields.items()
        if field.kind in ("float", "integer", "bool") and not paths.is_under(path, "infos")
    }
    size = sum(len(field) * field.row_bytes for field in fields.values())
    if size > _MOST_LOADED_BYTES or runner.current().cluster:
        return dataset
    try:
        arrays = read_whole(fields)
    except DataError:
        return dataset  # The searches say which episodes cannot be read.
    return dataset.with_rows(
        {path: Described(ArrayField(arrays[path]), fields[path].description) for path in fields}
    )
