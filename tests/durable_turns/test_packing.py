from adktrace.core.content import Content, Part
from adktrace.core.model import ModelRequest, ModelResponse
from adktrace.runtime.history import History
from adktrace.runtime.llm.request_records import compute_digest, describe_request, describe_summary_request
from adktrace.services.journal import ModelRecord, RequestRecord, ToolRecord
from adktrace.services.journal_packing import concatenate_entries, unpack_entries


def test_entry_that_is_not_packed_is_unchanged():
    entries = [("agent", "/a", None), ("list", "/b", ("x", "y")), ("tool", "/c", ToolRecord({"result": 1}))]
    assert unpack_entries(entries) == entries


def test_concatenated_entries_are_unpacked_in_order():
    entries = [("tool", "/a", ToolRecord, {"result": 1}, None, None, False), ("list", "/b", ("x", "y"))]
    expected = [("tool", "/a", ToolRecord({"result": 1}, has_tool_run=False)), entries[1]]
    assert unpack_entries([concatenate_entries(entries)]) == unpack_entries(entries) == expected


def test_packed_request_has_all_fields_of_its_record():
    request = ModelRequest("rule", (Content("user", [Part("hello")]),), output_schema={"type": "object"})
    history, response = History((), (), "agent", "branch", 5), ModelResponse(Content("model", [Part("reply")]))
    for packed_request, segments in [
        (describe_request(request, history, request.contents), None),
        (describe_summary_request(request, history), [compute_digest(request.contents)]),
    ]:
        expected = RequestRecord("rule", (), request.config, {"type": "object"}, ("agent", "branch", 5), 0, segments)
        entries = unpack_entries([("model", "/a", ModelRecord, *packed_request, "name", response, None, 7, None)])
        assert entries == [("model", "/a", ModelRecord(expected, "name", response, None, 7))]
