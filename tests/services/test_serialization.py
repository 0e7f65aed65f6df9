import re

from hypothesis import given
from hypothesis import strategies as st

from adktrace.core.content import Blob, Content, FunctionCall, Part
from adktrace.core.events import Event
from adktrace.core.model import Usage
from adktrace.services.path_segments import decode_segment, encode_segment
from adktrace.services.serialization import decode_event, encode_json, hash_key
from tests.services.helpers import EDGE_CASE_STRINGS, any_text

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | any_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(any_text, inner, max_size=3),
    max_leaves=5,
)


@given(any_text | st.sampled_from(EDGE_CASE_STRINGS))
def test_segment_is_portable_and_round_trips(text):
    segment = encode_segment(text)
    assert re.fullmatch(r"[a-z0-9_@=][a-z0-9_.@=-]{0,127}(?<!\.)", segment)
    assert decode_segment(segment) == text or (decode_segment(segment) is None and len(segment) == 128)


def test_segments_are_distinct_and_stable():
    assert len(set(map(encode_segment, EDGE_CASE_STRINGS))) == len(EDGE_CASE_STRINGS)
    texts = ["report-1.md", "", "..", "Ada/x", "con.txt"]
    assert list(map(encode_segment, texts)) == ["report-1.md", "=", "=2e=2e", "=41da=2fx", "=63on.txt"]


@given(any_text, st.binary(), st.dictionaries(any_text, json_values, max_size=3))
def test_arbitrary_event_round_trips(text, data, values):
    parts = [Part(text, Blob(data, text)), Part(function_call=FunctionCall(text, values), provider_data=values)]
    event = Event(text, text, text, text, 0.1, Content(text, parts), state_delta=values, state_removed=(text,))
    assert repr(decode_event(encode_json(event))) == repr(event)


def test_stored_format_is_stable():
    content = Content("model", [Part("é"), Part(inline_data=Blob(b"\xff", "image/png", "a"))])
    event = Event("e", "a", "t", "i", 1.5, content, state_delta={"k": [1]}, usage=Usage(3))
    stored = (
        '{"id":"e","author":"a","turn_id":"t","invocation_id":"i","timestamp":1.5,"content":{"role":"model","parts":'
        '[{"text":"é"},{"inline_data":{"data":"/w==","mime_type":"image/png","name":"a"}}]},'
        '"state_delta":{"k":[1]},"usage":{"input_tokens":3}}'
    ).encode()
    assert (encode_json(event), decode_event(stored)) == (stored, event)
    assert hash_key("app", "ada") == "9b893fd0ce909f120e05c87159ace857784dd955"
