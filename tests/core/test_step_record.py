from dataclasses import fields

from adktrace.semconv.step_record import StepRecord


def test_renamed_fields_use_their_stored_keys():
    record = StepRecord(
        "model",
        turn_id="t",
        turn_outcome="error",
        turn_outcome_ns=5,
        is_empty_response=True,
        is_unknown_tool=True,
        deduplication_key="k",
    )
    assert record.to_stored_fields() == {
        "step": "model",
        "verdict": "error",
        "verdict_ns": 5,
        "gave_no_answer": True,
        "tool_is_made_up": True,
        "same_work": "k",
    }


def test_every_field_round_trips_through_stored_form():
    record = StepRecord(**{field.name: f"value of {field.name}" for field in fields(StepRecord)})
    assert StepRecord.from_stored_fields(record.to_stored_fields(), record.turn_id) == record
