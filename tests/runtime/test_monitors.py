import asyncio
import gc
from itertools import count

import pytest
from pydantic import BaseModel, ValidationError, field_validator

from adktrace import Monitor, OutputValidationError, Part, ReadonlyContext, ToolContext
from adktrace.testing import say
from tests.runtime.helpers import RecordingRunner, create_agent, create_tool_agent, get_tool_results

SENSITIVE_TEXT = "diagnosis of Ada"


async def save_then_raise(ctx: ToolContext):
    ctx.state["n"] = [1]
    return await ctx.save_artifact("a", Part(text="x")) / 0


@pytest.mark.parametrize("error", [RuntimeError, asyncio.CancelledError, SystemExit])
async def test_monitor_exception_is_counted_logged_once_and_does_not_affect_the_turn(error, caplog):
    class RaisingMonitor(Monitor):
        def on_end(self, ctx, step):
            raise error

    baseline, monitored = (
        RecordingRunner(create_tool_agent(save_then_raise)),
        RecordingRunner(create_tool_agent(save_then_raise), monitors=[RaisingMonitor()]),
    )
    assert get_tool_results(await monitored.run_turn()) == get_tool_results(await baseline.run_turn())
    assert monitored.monitor.tree() == baseline.monitor.tree()
    assert (monitored.monitor_errors, len(caplog.records)) == (6, 1)


def test_invalid_monitor_raises_type_error():
    class AsyncMonitor(Monitor):
        async def on_end(self, ctx, step):
            pass

    for monitor, message in ((AsyncMonitor(), "remove `async`"), (Monitor, "instances"), (print, "instances")):
        with pytest.raises(TypeError, match=message):
            RecordingRunner(create_agent("a"), monitors=[monitor])


async def test_monitor_arguments_reference_no_runtime_object():
    runner = RecordingRunner(create_tool_agent(save_then_raise))
    await runner.run_turn()
    assert {type(ctx) for ctx in runner.monitor.contexts.values()} == {ReadonlyContext}
    reachable = [*runner.monitor.started, *runner.monitor.steps, *runner.monitor.contexts.values()]
    for value in reachable:
        assert type(value).__module__.startswith("adktrace.core") or isinstance(value, str | int | float | tuple | None)
        reachable += [referent for referent in gc.get_referents(value) if not isinstance(referent, type)]


class Patient(BaseModel):
    age: int = 0
    note: str = ""
    doses: dict[str, int] = {}

    @field_validator("note")
    @classmethod
    def reject_note(cls, note):
        raise ValueError(f"invalid note: {note}")


def raise_chained(error):
    raise RuntimeError(f"failed: {error}") from error


def raise_unchained(error):
    raise RuntimeError(f"failed on {error.errors()}") from None


def raise_in_group(error):
    raise ExceptionGroup("many", [error])


def raise_unchanged(error):
    raise error


@pytest.mark.parametrize(
    "invalid_fields", [{"age": SENSITIVE_TEXT}, {"note": SENSITIVE_TEXT}, {"doses": {"x": SENSITIVE_TEXT}}]
)
@pytest.mark.parametrize(
    "handle_error",
    [raise_unchanged, raise_chained, raise_unchained, raise_in_group, lambda error: {"error": str(error)}],
)
async def test_step_error_omits_input_from_a_validation_error_in_a_tool(invalid_fields, handle_error):
    def validate_patient():
        try:
            Patient(**invalid_fields)
        except ValidationError as error:
            return handle_error(error)

    runner = RecordingRunner(create_tool_agent(validate_patient))
    await runner.run_turn()
    [step] = runner.monitor.of_kind("tool")
    assert step.outcome == "error"
    assert SENSITIVE_TEXT not in repr(step.error)


@pytest.mark.parametrize(
    "invalid_fields", [{"age": SENSITIVE_TEXT}, {"note": SENSITIVE_TEXT}, {"doses": {SENSITIVE_TEXT: "x"}}]
)
async def test_step_error_omits_tool_arguments_and_model_output(invalid_fields):
    async def admit_patient(patient: Patient):
        pass

    response = say(Patient.model_construct(**invalid_fields).model_dump_json(warnings=False))
    tool_runner = RecordingRunner(create_tool_agent(admit_patient, {"patient": invalid_fields}))
    output_runner = RecordingRunner(create_agent("a", response, output_schema=Patient, output_retries=0))
    await tool_runner.run_turn()
    with pytest.raises(OutputValidationError):
        await output_runner.run_turn()
    errors = [step.error for step in tool_runner.monitor.steps + output_runner.monitor.steps if step.error]
    assert [next(iter(invalid_fields)) in error.message and SENSITIVE_TEXT not in repr(error) for error in errors] == [
        True
    ] * 3


async def test_step_error_has_a_stack_if_str_raises():
    class UnprintableError(Exception):
        def __str__(self):
            raise ValueError

    async def raise_unprintable():
        raise UnprintableError

    runner = RecordingRunner(create_tool_agent(raise_unprintable))
    assert (await runner.run_turn()).text == "done"
    assert "in raise_unprintable" in runner.monitor.of_kind("tool")[0].error.stack


async def test_step_interval_is_inside_its_parent_if_the_wall_clock_jumps(monkeypatch):
    timestamps = count(10**18, 10**15)
    monkeypatch.setattr("adktrace.runtime.steps.time_ns", lambda: next(timestamps))
    runner = RecordingRunner(create_tool_agent(save_then_raise))
    await runner.run_turn()
    intervals = {step.id: (step.start_ns, step.start_ns + round(step.duration * 1e9)) for step in runner.monitor.steps}
    for step in runner.monitor.steps[:-1]:
        (start, end), (parent_start, parent_end) = intervals[step.id], intervals[step.parent_id]
        assert parent_start <= start <= end <= parent_end
