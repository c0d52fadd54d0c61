"""The stages as functions. Each takes a dataset or a path, and returns a lazy dataset."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec

from offlinekit import io
from offlinekit.core.dataset import Dataset
from offlinekit.stages.absorb import Absorb
from offlinekit.stages.derive import Derive
from offlinekit.stages.edit import Edit
from offlinekit.stages.mask import Mask
from offlinekit.stages.mix import Mix
from offlinekit.stages.normalize import Normalize
from offlinekit.stages.select import Select

Given = ParamSpec("Given")


def _function(
    stage: Callable[Given, Callable[[Dataset], Dataset]],
) -> Callable[Concatenate[io.Data, Given], Dataset]:
    """Make a function of a stage's class: a dataset, then the class's options by keyword."""

    def apply(dataset: io.Data, /, *args: Given.args, **options: Given.kwargs) -> Dataset:
        return stage(*args, **options)(io.open(dataset))

    signature = inspect.signature(stage)
    first = inspect.Parameter("dataset", inspect.Parameter.POSITIONAL_ONLY)
    vars(apply)["__signature__"] = signature.replace(
        parameters=[first, *signature.parameters.values()], return_annotation=Dataset
    )
    apply.__name__ = apply.__qualname__ = stage.__name__.lower()
    apply.__doc__ = stage.__doc__
    return apply


select = _function(Select)
mask = _function(Mask)
edit = _function(Edit)
derive = _function(Derive)
normalize = _function(Normalize)
absorb = _function(Absorb)


def mix(
    *datasets: io.Data,
    expert: io.Data | Sequence[io.Data] = (),
    offline: io.Data | Sequence[io.Data] = (),
    **options: Any,
) -> Dataset:
    """Join `datasets`; or `expert` and then `offline` data, marked in the `expert` column.

    The options are those of the `mix` command: `expert_episodes=200`, `weight=[1, 3]` and so on.
    """
    stage = Mix(**options)
    groups = [io.as_list(group) for group in (datasets, expert, offline)]
    stage.check_inputs(*map(len, groups))
    return stage(*([io.open(each) for each in group] for group in groups))
