"""The warnings are declared in one place, and none is given in any other way."""

import ast
from pathlib import Path

import offlinekit
from offlinekit.base.concerns import CONCERNS

PACKAGE = Path(offlinekit.__file__).parent


def calls_of(*functions):
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in functions:
                yield path.relative_to(PACKAGE).as_posix(), node


def test_the_declared_warnings_are_those_that_are_given():
    given = {ast.literal_eval(call.args[0]) for _, call in calls_of("warn", "messages.warn")}
    assert given == CONCERNS.keys()


def test_no_warning_is_given_without_a_name():
    places = [path for path, _ in calls_of("log.warning", "log.error", "warnings.warn")]
    assert places == ["base/messages.py"]
