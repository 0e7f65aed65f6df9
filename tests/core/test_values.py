import copy
import json
from dataclasses import FrozenInstanceError, replace
from enum import StrEnum
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adktrace import Blob, Content, FileAccess, FunctionCall, Part, ReadonlyContext
from adktrace.core.ids import generate_id
from adktrace.core.immutable import freeze, thaw
from adktrace.core.text import replace_surrogates_in_json
from adktrace.core.threads import run_in_thread

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=12,
)


def iterate_containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_containers(item)


@given(json_values)
def test_frozen_value_equals_source_and_rejects_mutation_at_every_depth(value):
    frozen = freeze(value, "cart")
    assert json.loads(json.dumps(frozen)) == frozen == value
    for container in iterate_containers(frozen):
        with pytest.raises(TypeError, match=r'edit\("cart"\)'):
            container.clear()
    for plain in (thaw(frozen), copy.deepcopy(frozen)):
        assert plain == value
        assert all(type(container) in (dict, list) for container in iterate_containers(plain))


@pytest.mark.parametrize("value", [b"x", {1}, float("nan"), {1: 2}, [object()], {"a": {"b": float("inf")}}])
def test_non_json_value_error_names_state_key(value):
    with pytest.raises(TypeError, match=r'state\["cart"\] must be JSON'):
        freeze(value, "cart")


def test_freeze_rejects_cycles_and_converts_enums_to_str():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(TypeError, match="itself"):
        freeze(cycle)
    assert type(freeze({"size": StrEnum("Size", "large").large})["size"]) is str


def test_content_copies_mutable_arguments():
    data, args = bytearray(b"ab"), {"list": [1]}
    parts = [Part(inline_data=Blob(data=data)), Part(function_call=FunctionCall("f", args)), Part(text="é")]
    content = Content(role="user", parts=parts)
    data.clear(), args["list"].clear(), parts.clear()
    assert [part.size for part in content.parts] == [2, 0, 2]
    assert content.function_calls[0].args == {"list": [1]}
    with pytest.raises(FrozenInstanceError):
        content.role = "model"


def test_content_text_excludes_thoughts():
    assert Content("model", [Part("hm", thought=True), Part("yes")]).text == "yes"


def test_session_key_is_empty_without_session():
    assert ReadonlyContext().session_key == ""
    assert ReadonlyContext(user_id="ada", session_id="monday").session_key == "ada/monday"


def test_generated_ids_are_unique_uuid7():
    ids = [generate_id() for _ in range(10_000)]
    assert len(set(ids)) == 10_000
    assert {(UUID(value).version, len(value)) for value in ids} == {(7, 32)}


async def test_stop_iteration_in_thread_raises_runtime_error():
    with pytest.raises(RuntimeError, match="StopIteration"):
        await run_in_thread(lambda: next(iter(())))


def test_file_access_records_whether_mode_was_omitted():
    access = FileAccess("a")
    assert access == FileAccess("a", "read")
    assert (access.mode_is_default, FileAccess("a", "read").mode_is_default) == (True, False)
    assert replace(access, path="b").mode_is_default
    assert copy.deepcopy(access).mode_is_default
    assert not replace(access, mode="write").mode_is_default


def test_lone_surrogates_are_replaced_in_json_keys_and_values():
    assert replace_surrogates_in_json({"a\ud800": ["é\udc00", 1]}) == {"a\ufffd": ["é\ufffd", 1]}
