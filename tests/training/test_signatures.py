import inspect
import re
from typing import get_type_hints

import pytest

from offlinekit import training
from offlinekit.training.samplers import SamplerOptions, UniformSampler
from offlinekit.training.selection import Selection, SelectionOptions
from offlinekit.training.transitions import TransitionOptions


@pytest.mark.parametrize("name", sorted({*training.__all__} - {"Normalizer"}))
def test_each_parameter_is_named_typed_and_documented(name):
    public = getattr(training, name)
    parameters = inspect.signature(public).parameters
    assert sorted(re.findall(r"^    (\w+): ", inspect.getdoc(public), re.M)) == sorted(parameters)
    for parameter in parameters.values():
        assert parameter.kind != parameter.VAR_KEYWORD
        assert parameter.annotation is not parameter.empty


@pytest.mark.parametrize(
    ("options", "owner"),
    [
        (SelectionOptions, Selection),
        (TransitionOptions, training.Transitions),
        (SamplerOptions, UniformSampler),
    ],
)
def test_type_checkers_see_the_options_that_there_are(options, owner):
    parameters = inspect.signature(owner).parameters.values()
    declared = {each.name for each in parameters if each.kind == each.KEYWORD_ONLY}
    assert set(get_type_hints(options)) == declared
