"""Starts and ends steps, notifies monitors, and isolates the turn from monitor failures."""

import inspect
import logging
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from itertools import count
from time import perf_counter_ns, time_ns
from typing import Any

from adktrace.core.monitoring import (
    PENDING_REQUESTS_HOOK_NAME,
    SCORE_HOOK_NAME,
    SESSION_WAIT_HOOK_NAMES,
    TASK_TRACE_HOOK_NAMES,
    Monitor,
    ReadonlyContext,
)
from adktrace.core.private_values import deduplicate_values, iterate_context_values, iterate_step_values
from adktrace.core.rate_limited_logging import RateLimitedLogger
from adktrace.core.steps import (
    Detail,
    InvocationDetail,
    Outcome,
    PrivateValue,
    StateChange,
    Step,
    StepError,
    attach_private_values,
)
from adktrace.runtime.concurrency import is_interruption
from adktrace.runtime.step_errors import describe_exception
from adktrace.runtime.suspension import find_suspension
from adktrace.runtime.validation import check_parameters

logger = logging.getLogger("adktrace")

HOOK_NAMES = ("on_start", "on_end")

Hook = Callable[[ReadonlyContext, Step], None]

current_step: ContextVar[RecordedStep | None] = ContextVar("adktrace_step", default=None)
step_ids = count(1)


class StepRecorder:
    """Delivers steps to the monitors of one runner.

    Attributes:
        monitors: The monitors.
        start_hooks: The `on_start` methods, in the order of the monitors.
        end_hooks: The `on_end` methods, in reverse order.
        wait_start_hooks: The hooks for the start of a turn's wait for its session.
        wait_end_hooks: The hooks for the end of that wait.
        score_hooks: The hooks for a score.
        pending_request_hooks: The hooks for a snapshot of the application's pending requests.
        trace_capture_hooks: The hooks for the spawn of a task that runs in a worker.
        trace_attach_hooks: The hooks for the start of that task.
        is_active: Whether there is at least one hook.
        error_count: The number of exceptions that hooks have raised.
    """

    def __init__(self, monitors: Iterable[Monitor] = ()) -> None:
        self.monitors = monitors = list(monitors)
        for monitor in monitors:
            _validate_monitor(monitor)
        self.start_hooks = _collect_hooks(monitors, "on_start")
        self.end_hooks = _collect_hooks(reversed(monitors), "on_end")

        def collect_optional_hooks(name: str) -> list[Any]:
            return [getattr(monitor, name) for monitor in monitors if hasattr(monitor, name)]

        self.wait_start_hooks, self.wait_end_hooks = map(collect_optional_hooks, SESSION_WAIT_HOOK_NAMES)
        self.trace_capture_hooks, self.trace_attach_hooks = map(collect_optional_hooks, TASK_TRACE_HOOK_NAMES)
        self.score_hooks = collect_optional_hooks(SCORE_HOOK_NAME)
        self.pending_request_hooks = collect_optional_hooks(PENDING_REQUESTS_HOOK_NAME)
        self.is_active = bool(self.start_hooks or self.end_hooks)
        self.error_count = 0
        self._logger = RateLimitedLogger(logger)

    def call_hooks[T](
        self, hooks: list[Callable[[ReadonlyContext, T], None]], ctx: ReadonlyContext, subject: T
    ) -> None:
        """Call every hook. Count and log exceptions, but re-raise an interruption after the last hook."""
        interruption = None
        for hook in hooks:
            try:
                hook(ctx, subject)
            except BaseException as error:  # noqa: BLE001 - No monitor failure may reach the turn.
                if is_interruption(error):
                    interruption = error
                else:
                    self._record_hook_error(hook, error)
        if interruption is not None:
            raise interruption

    def _record_hook_error(self, hook: object, error: BaseException) -> None:
        self.error_count += 1
        self._logger.log(
            id(hook),
            logging.ERROR,
            "The monitor method %s raised an exception; the turn continues. Monitor errors: %d.",
            getattr(hook, "__qualname__", "<unknown>"),
            self.error_count,
            exc_info=error,
        )


def _validate_monitor(monitor: object) -> None:
    methods = {name: getattr(monitor, name) for name in HOOK_NAMES if hasattr(monitor, name)}
    if isinstance(monitor, type) or not methods:
        raise TypeError(f"monitors must contain instances of Monitor, such as TracingMonitor(), got {monitor!r}.")
    class_name = type(monitor).__name__
    for name, method in methods.items():
        if inspect.iscoroutinefunction(method):
            raise TypeError(f"{class_name}.{name} must be a synchronous function: remove `async`.")
        check_parameters(f"A monitor's {name}", method, "ctx", "step")
    unknown_hooks = [name for name in dir(monitor) if name.startswith("on_") and name not in HOOK_NAMES]
    if unknown_hooks and not any(_collect_hooks([monitor], name) for name in HOOK_NAMES):
        raise TypeError(
            f"{class_name}.{unknown_hooks[0]} is not a monitor hook. Define on_start(ctx, step) or on_end(ctx, step)."
        )


def _collect_hooks(monitors: Iterable[object], name: str) -> list[Hook]:
    """Return the method `name` of each monitor, except the no-op inherited from `Monitor`."""
    hooks = [getattr(monitor, name) for monitor in monitors if hasattr(monitor, name)]
    return [hook for hook in hooks if getattr(hook, "__func__", None) is not getattr(Monitor, name)]


class StepScope:
    """A context manager around one step. This base class is the no-op used when a runner has no monitors."""

    __slots__ = ()

    def __enter__(self) -> StepScope:
        return self

    def __exit__(self, exc_type: object, exc_value: BaseException | None, traceback: object) -> None:
        pass

    def update_detail(self, **fields: Any) -> None:
        """Set `fields` on the detail that the step ends with."""

    def set_outcome(self, outcome: Outcome, error: BaseException | StepError | None = None) -> None:
        """Set the outcome that applies if the block exits without an exception."""

    def record_state_change(self, change: StateChange) -> None:
        """Add `change` to the step, merged with any earlier change of the same key."""

    def add_private_values(self, values: Iterable[PrivateValue]) -> None:
        """Add `values` to the content that the errors of this step and its descendants may quote."""


NOOP_STEP = StepScope()


class RecordedStep(StepScope):
    """A step that is reported to monitors.

    Attributes:
        recorder: The recorder that receives the step.
        step: The step as passed to `on_start`.
        start_counter_ns: The value of `perf_counter_ns` at the start.
    """

    __slots__ = (
        "_detail_changed",
        "_detail_fields",
        "_detail_type",
        "_error",
        "_get_context",
        "_outcome",
        "_previous_step",
        "_private_values",
        "_state_changes",
        "recorder",
        "start_counter_ns",
        "step",
    )

    def __init__(
        self,
        recorder: StepRecorder,
        get_context: Callable[[], ReadonlyContext],
        name: str,
        detail_type: Callable[..., Detail],
        detail_fields: dict[str, Any],
    ) -> None:
        self.recorder = recorder
        self._get_context = get_context
        self._detail_type = detail_type
        self._detail_fields = detail_fields
        self._detail_changed = False
        self._outcome: Outcome = "ok"
        self._error: BaseException | StepError | None = None
        self._state_changes: dict[str, StateChange] = {}
        self._private_values: tuple[PrivateValue, ...] = ()
        self._previous_step = parent = current_step.get()
        detail = detail_type(**detail_fields)
        self.start_counter_ns: int = perf_counter_ns()
        if type(detail) is InvocationDetail and detail.origin == "turn":
            wait_ns = round(detail.session_wait * 1e9)
            parent_id, start_ns = None, time_ns() - wait_ns
            self.start_counter_ns -= wait_ns
        elif parent is None or parent.recorder is not recorder:
            parent_id, start_ns = None, time_ns()
        else:
            # All steps of a tree use one monotonic clock. Otherwise a child could appear to end after its parent.
            parent_id = parent.step.id
            start_ns = parent.step.start_ns + self.start_counter_ns - parent.start_counter_ns
        self.step: Step = Step(next(step_ids), parent_id, detail.kind, name, detail, start_ns)

    def __enter__(self) -> RecordedStep:
        current_step.set(self)
        if self.recorder.start_hooks:
            try:
                self.recorder.call_hooks(self.recorder.start_hooks, self._get_context(), self.step)
            except BaseException as interruption:
                self.__exit__(None, interruption, None)
                raise
        return self

    def __exit__(self, exc_type: object, exc_value: BaseException | None, traceback: object) -> None:
        duration = (perf_counter_ns() - self.start_counter_ns) / 1e9
        outcome, error, self._error = self._outcome, self._error, None
        if isinstance(exc_value, Exception):
            outcome, error = "error", exc_value
        elif exc_value is not None:
            outcome, error = "suspended" if find_suspension(exc_value) else "cancelled", None
        if isinstance(error, BaseException):
            error = describe_exception(error)
        if error is not None:
            private_values = self.collect_private_values()
            attach_private_values(error, private_values)
            if exc_value is not None and self._previous_step is not None:
                # The exception becomes the parent's error too.
                self._previous_step.add_private_values(private_values)
        start = self.step
        detail = self._detail_type(**self._detail_fields) if self._detail_changed else start.detail
        changes = tuple(self._state_changes.values()) if self._state_changes else ()
        # Positional arguments: this runs for every step.
        step = Step(
            start.id, start.parent_id, start.kind, start.name, detail, start.start_ns, outcome, duration, error, changes
        )
        try:
            self.recorder.call_hooks(self.recorder.end_hooks, self._get_context(), step)
        finally:
            # The garbage collector closes an abandoned coroutine in whichever context is current at that time.
            if current_step.get() is self:
                current_step.set(self._previous_step)

    def update_detail(self, **fields: Any) -> None:
        """Set `fields` on the detail that the step ends with."""
        self._detail_fields.update(fields)
        self._detail_changed = True

    def set_outcome(self, outcome: Outcome, error: BaseException | StepError | None = None) -> None:
        """Set the outcome that applies if the block exits without an exception."""
        self._outcome, self._error = outcome, error

    def record_state_change(self, change: StateChange) -> None:
        """Add `change` to the step, merged with any earlier change of the same key."""
        previous = self._state_changes.get(change.key)
        if previous is not None:
            change = StateChange(change.key, previous.before, change.after, previous.added, change.removed)
        self._state_changes[change.key] = change

    def add_private_values(self, values: Iterable[PrivateValue]) -> None:
        """Add `values` to the content that the errors of this step and its descendants may quote."""
        self._private_values = deduplicate_values([*self._private_values, *values])

    def collect_private_values(self) -> tuple[PrivateValue, ...]:
        """Return the content of this step and its ancestors, innermost first."""
        return deduplicate_values(
            [
                *self._private_values,
                # A sync tool that was cancelled may still be writing from its thread.
                *iterate_step_values(self.step.detail, self._state_changes.copy().values()),
                *(() if self._previous_step is None else self._previous_step.collect_private_values()),
                *iterate_context_values(self._get_context()),
            ]
        )
