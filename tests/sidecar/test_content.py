import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from adktrace.otlp.attribute_values import decode_attribute
from tests.support.sidecar import SidecarProcess
from tests.support.spans import TurnSpans, build_request, decode_spans, encode_key_values

PROSE = "my results came back positive"
DROPPED = "adktrace.dropped_attributes"


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    with SidecarProcess(tmp_path_factory.mktemp("content"), "--keep-attribute", "shop.*, ticket") as process:
        yield process


def get_attributes(message):
    return dict(decode_attribute(attribute.SerializeToString()) for attribute in message.attributes)


def add_agent_span(turn, attributes):
    attributes = {"gen_ai.operation.name": "invoke_agent", **attributes}
    return turn.add_plain_span("invoke_agent clerk", attributes, parent=b"")


def export_turn(sidecar, turn_id):
    return sidecar.http.get(f"/api/turns/{turn_id}/export?format=protobuf").raise_for_status().content


def test_content_is_dropped_from_span_events_links_and_resource(sidecar, rng, tmp_path):
    turn = TurnSpans(rng)
    retained = {"session.id": "visit 31", "order": "A-1007", "shop.note": "gift wrap", "ticket": "second try"}
    span = add_agent_span(turn, {**retained, "acme.remark": PROSE, DROPPED: ["earlier"]})
    span.events.add(name="tool.output", attributes=encode_key_values({"city": "positive", "exit_code": 1}))
    span.links.add(trace_id=turn.trace_id, span_id=turn.root_id, attributes=encode_key_values({"why": PROSE}))
    request = ExportTraceServiceRequest.FromString(build_request(turn.spans, scope="acme"))
    request.resource_spans[0].resource.attributes.extend(
        encode_key_values({"team": "Payments Europe", "process.command_args": ["ask", PROSE]})
    )
    sidecar.send(request.SerializeToString())

    exported = export_turn(sidecar, turn.trace_id.hex())
    assert b"positive" not in exported
    [stored] = decode_spans(exported)
    expected = retained | {DROPPED: ["acme.remark", "city", "earlier", "why"]}
    assert expected.items() <= get_attributes(stored).items()
    assert get_attributes(stored.events[0]) == {"exit_code": 1}
    assert get_attributes(ExportTraceServiceRequest.FromString(exported).resource_spans[0].resource) == {
        "service.name": "shop",
        "team": "Payments Europe",
        DROPPED: ["process.command_args"],
    }
    with SidecarProcess(tmp_path, *sidecar.flags) as next_sidecar:
        next_sidecar.send(exported)
        [forwarded] = decode_spans(export_turn(next_sidecar, turn.trace_id.hex()))
    assert get_attributes(forwarded) == get_attributes(stored)


def test_debugger_shows_dropped_attributes_with_their_flags(sidecar, rng):
    turn = TurnSpans(rng)
    keys = ("user_prompt", "llm.input_messages.0.message.content", "llm.input_messages.1.message.role", "<b> $(x)")
    add_agent_span(turn, dict.fromkeys(keys, PROSE))
    sidecar.send(build_request(turn.spans, scope="acme"))
    page = sidecar.http.get(f"/turns/{turn.trace_id.hex()}").raise_for_status().text
    assert "--keep-attribute user_prompt<" in page
    assert page.count("--keep-attribute &#39;llm.input_messages.*&#39;") == 1
    assert "--keep-attribute &#39;&lt;b&gt;?$(x)&#39;" in page


def test_first_party_span_retains_custom_attributes_and_long_integers(sidecar, rng):
    turn = TurnSpans(rng)
    attributes = {"acme.remark": PROSE, "gen_ai.tool.call.result": '{"parcel": 92001901755477000123}'}
    span = turn.add_step("tool", "execute_tool track", attributes)
    sidecar.send(build_request(turn.spans))
    page = sidecar.http.get(f"/turns/{turn.turn_id}", params={"span": span.span_id.hex()}).raise_for_status().text
    assert PROSE in page
    # The number appears in the formatted result and in the attribute.
    assert page.count("92001901755477000123") == 2


def test_tool_arguments_are_replaced_in_its_error(sidecar, rng):
    turn, message = TurnSpans(rng), "No clinic in 'Bergen' is open"
    call = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.call.arguments": '{"city": "Bergen"}'}
    parent_id = add_agent_span(turn, {}).span_id
    raised = turn.add_plain_span("execute_tool find", call, parent=parent_id)
    raised.status.code, raised.status.message = 2, message
    stack = f'Traceback (most recent call last):\n  File "app.py", line 3, in find\nValueError: {message}'
    exception = {"exception.message": message, "exception.stacktrace": stack}
    raised.events.add(name="exception", attributes=encode_key_values(exception))
    result = {"gen_ai.tool.call.result": f'{{"error": "{message}"}}'}
    turn.add_plain_span("execute_tool find", call | result, parent=parent_id)
    sidecar.send(build_request(turn.spans, scope="acme"))

    assert b"Bergen" not in export_turn(sidecar, turn.trace_id.hex())
    errors = [span["error"] for span in sidecar.get(f"/api/turns/{turn.trace_id.hex()}")["spans"] if span["error"]]
    assert [error["message"] for error in errors] == ["No clinic in '<argument city>' is open"] * 2
    assert stack.replace("Bergen", "<argument city>") in [error["stack"] for error in errors]
