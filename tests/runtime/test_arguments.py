import json
from inspect import Parameter
from typing import Annotated

from hypothesis import given
from hypothesis import strategies as st

from adktrace.runtime.errors import InvalidArgumentsError
from adktrace.runtime.tools.arguments import Argument, Arguments

names = st.sampled_from(["a", "title", "json", "_id"])
scalars = st.sampled_from(["", "1", "x", "\ud800", 0, 1, 2**70, 1.0, 1.5, True, False, None])
defaults = st.sampled_from([Parameter.empty, Parameter.empty, "x", 1, 1.5, True, None])
arguments = st.builds(Argument, st.sampled_from([str, int, float, bool]), defaults, st.none() | st.just("Two\n lines."))


def get_check_result(tool_arguments, args):
    try:
        return repr(tool_arguments.validate_values(args))
    except InvalidArgumentsError as error:
        return str(error)


@given(st.dictionaries(names, arguments, max_size=3), st.data())
def test_scalar_arguments_match_pydantic_schema_and_validation(arguments_by_name, data):
    annotated = {
        name: argument._replace(annotation=Annotated[argument.annotation, "same"])
        for name, argument in arguments_by_name.items()
    }
    fast_path, pydantic_path = Arguments("tool", arguments_by_name, False), Arguments("tool", annotated, False)
    assert json.dumps(fast_path.build_schema()) == json.dumps(pydantic_path.build_schema())
    valid_args = {name: argument.annotation(1) for name, argument in arguments_by_name.items() if argument.required}
    for base_args in ({}, valid_args, valid_args):
        args = base_args | data.draw(st.dictionaries(names, scalars, max_size=2))
        assert get_check_result(fast_path, args) == get_check_result(pydantic_path, args)
