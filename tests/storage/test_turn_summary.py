import orjson
import pytest

from adktrace.sidecar.storage.turn_summary import PendingSummary

COMPLETE_JSON = '{"service": [5, -20], "user_id": [7, -1], "end": 25, "foreign": 1, "counted": 1, "presumed": 1}'
COMPLETE_SUMMARY = PendingSummary(
    identity_ranks={"service": (5, -20), "user_id": (7, -1)},
    end_ns=25,
    is_third_party=True,
    is_counted=True,
    is_root_presumed=True,
)


@pytest.mark.parametrize(("stored_json", "summary"), [("{}", PendingSummary()), (COMPLETE_JSON, COMPLETE_SUMMARY)])
def test_pending_summary_has_the_stored_json_format(stored_json, summary):
    assert PendingSummary.from_stored_fields(orjson.loads(stored_json)) == summary
    assert orjson.loads(orjson.dumps(summary.to_stored_fields())) == orjson.loads(stored_json)


def test_pending_summary_in_format_1_is_parsed():
    stored_fields = {
        "end": 25,
        "foreign": 1,
        "verdict": [25, False, "ok"],
        "last_step": [9, False, "ok"],
        "top": [0, False],
    }
    assert PendingSummary.from_stored_fields(stored_fields) == PendingSummary(end_ns=25, is_third_party=True)
