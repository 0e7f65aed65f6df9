"""Calls a model with a timeout, retries and a fallback. Every model call goes through `ModelCaller.call_model`."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from time import time_ns

from adktrace.core.backoff import Backoff
from adktrace.core.content import Content, Part
from adktrace.core.model import Model, ModelError, ModelRequest, ModelResponse
from adktrace.core.steps import ModelDetail
from adktrace.pricing.providers import find_provider_by_name
from adktrace.runtime.agent import AgentRun
from adktrace.runtime.concurrency import count_cancel_requests, reraise_cancellation
from adktrace.runtime.error_records import describe_error
from adktrace.runtime.llm.call_cost import calculate_call_cost, get_server_address
from adktrace.runtime.llm.deadlines import Deadline
from adktrace.runtime.llm.request_records import PackedRequest
from adktrace.runtime.steps import NOOP_STEP, StepScope
from adktrace.semconv.values import PICODOLLARS_PER_DOLLAR, parse_text
from adktrace.services.journal import ModelRecord
lazy from adktrace.models import ProviderModel, resolve_model


class ModelTimeoutError(ModelError):
    """The model sent no data for longer than the agent's `model_timeout`."""


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    """The retry limits for each model of an agent. Delays grow exponentially, with jitter.

    Attributes:
        attempts: The maximum number of attempts per model, including the first.
        initial_delay: The seconds to wait after the first failure.
        max_delay: The maximum delay in seconds. A provider that requests a longer delay is not retried.

    Raises:
        ValueError: `attempts` is less than 1, or a delay is negative.
    """

    attempts: int = 3
    initial_delay: float = 0.5
    max_delay: float = 60.0

    def __post_init__(self) -> None:
        if self.attempts < 1 or self.initial_delay < 0 or self.max_delay < 0:
            raise ValueError(f"attempts must be 1 or more, and initial_delay and max_delay 0 or more, got {self!r}.")

    def delay_after(self, attempt: int, error: ModelError) -> float | None:
        """Compute the delay before the next attempt.

        Args:
            attempt: The number of the failed attempt, starting at 1.
            error: The error of that attempt.

        Returns:
            The seconds to wait, or None if the model must not be retried.
        """
        requested_delay = error.retry_after or 0.0
        if not error.retryable or attempt >= self.attempts or requested_delay > self.max_delay:
            return None
        return max(requested_delay, Backoff(self.initial_delay, self.max_delay).compute_delay(attempt))


def to_model(model: str | Model) -> Model:
    """Resolve a model name, or validate a Model object."""
    if isinstance(model, str):
        return resolve_model(model)
    if not all(hasattr(model, name) for name in ("generate", "name", "provider")):
        raise TypeError(
            'model must be a name such as "gemini-2.5-flash", or an object with generate, name and provider, '
            f"got {model!r}."
        )
    if not isinstance(model, ProviderModel):
        # This loads the price table, so that no turn waits for it. A ProviderModel loads it with its client library.
        find_provider_by_name(parse_text(model.provider))
    return model


@dataclass(frozen=True, slots=True)
class ModelCaller:
    """The models and failure handling of one agent."""

    models: Sequence[Model]
    """The primary model, followed by the fallback if there is one."""
    retry: RetryPolicy
    timeout_seconds: float | None

    async def call_model(
        self,
        run: AgentRun,
        request: ModelRequest,
        key: str,
        request_record: PackedRequest,
        stream: bool = False,
        prompt_hash: str = "",
    ) -> ModelResponse:
        """Send `request`, with one step per attempt, and return the first response or raise the last error.

        Each attempt is recorded in the journal under `key`, with `request_record`.
        """
        playback = run.invocation.journal.playback
        if playback and (entry := playback.find_entry("model", key)) and entry.value.error is None:
            recorded: ModelResponse = entry.value.response
            return recorded
        replay = run.invocation.journal.replay
        models = self.models if replay is None else [replay.wrap_model(model, key) for model in self.models]
        model_index = model_attempt = total_attempt = 0
        while True:
            model_attempt, total_attempt = model_attempt + 1, total_attempt + 1
            model = models[model_index]
            forwarder = _StreamForwarder(run, self.timeout_seconds) if stream else None
            await run.invocation.turn.raise_if_cancelled()
            run.invocation.turn.check_cost_limit()
            run.invocation.turn.count_model_call()
            initial_cancel_count = count_cancel_requests()
            try:
                with record_model_step(run, model, request, stream, total_attempt, model_index > 0) as step:
                    step.update_detail(prompt_hash=prompt_hash)
                    return await self._run_attempt(run, model, request, forwarder, step, key, request_record)
            except Exception as error:
                reraise_cancellation(error, initial_cancel_count)
                if forwarder is not None and forwarder.has_sent_text:
                    await run.emit_partial_event(None, restarts=True)
                if not isinstance(error, ModelError):
                    raise
                delay = self.retry.delay_after(model_attempt, error)
                if delay is None:
                    model_index, model_attempt = model_index + 1, 0
                    if model_index == len(self.models):
                        raise
            await asyncio.sleep(delay if delay and (replay is None or replay.live_model) else 0)

    async def _run_attempt(
        self,
        run: AgentRun,
        model: Model,
        request: ModelRequest,
        forwarder: _StreamForwarder | None,
        step: StepScope,
        key: str,
        request_record: PackedRequest,
    ) -> ModelResponse:
        response: ModelResponse | None = None
        error: BaseException | None = None
        start_ns = time_ns()
        try:
            response = await self._generate_response(model, request, forwarder)
            if response.finish_reason == "error" and not response.content.parts:
                raise ModelError(f'{model.name} returned no content, with finish_reason "error".', retryable=True)
            return response
        except BaseException as attempt_error:
            error = attempt_error
            raise
        finally:
            usage = None if response is None else response.usage
            if isinstance(error, ModelError):
                usage = usage or error.usage
            is_incomplete = error is not None and (
                (isinstance(error, ModelError) and error.usage_incomplete)
                or (usage is None and forwarder is not None and forwarder.has_sent_text)
            )
            invocation, prices = run.invocation, run.invocation.services.prices
            cost = None if is_incomplete else calculate_call_cost(model, response, usage, error, start_ns, prices)
            error_record = None if error is None else describe_error(error)
            invocation.journal.entries.append(
                ("model", key, ModelRecord, *request_record, model.name, response, usage, cost, error_record)
            )
            # The traceback of `error` references this frame.
            del error
            if usage is not None:
                invocation.usages.append(usage)
            invocation.costs.append(cost)
            invocation.turn.add_cost(cost, model.name)
            cost_usd = None if cost is None else cost / PICODOLLARS_PER_DOLLAR
            step.update_detail(response=response, usage=usage, usage_incomplete=is_incomplete, cost_usd=cost_usd)

    async def _generate_response(
        self, model: Model, request: ModelRequest, forwarder: _StreamForwarder | None
    ) -> ModelResponse:
        deadline = Deadline(self.timeout_seconds) if forwarder is None else forwarder.deadline
        try:
            async with deadline.timeout:
                deadline.start_timer()
                response = await model.generate(request, None if forwarder is None else forwarder.forward_text)
        except TimeoutError:
            if not deadline.timeout.expired():
                raise
            message = (
                f"{model.name} sent no data for {self.timeout_seconds:g} s. To wait longer, increase model_timeout."
            )
            raise ModelTimeoutError(message, retryable=True, usage_incomplete=True) from None
        finally:
            deadline.stop_timer()
        if not isinstance(response, ModelResponse):
            raise TypeError(
                f"generate of the model {model.name} must return a ModelResponse, got {type(response).__name__}."
            )
        return response


class _StreamForwarder:
    """Emits streamed text. The timeout restarts after each chunk, and is suspended while the consumer blocks."""

    def __init__(self, run: AgentRun, timeout_seconds: float | None) -> None:
        self._run = run
        self.deadline = Deadline(timeout_seconds)
        self.has_sent_text = False

    async def forward_text(self, text: str) -> None:
        if not text or self.deadline.timeout.expired():
            return
        self.has_sent_text = True
        self.deadline.stop_timer()
        await self._run.emit_partial_event(Content("model", (Part(text),)))
        self.deadline.start_timer()


def record_model_step(
    run: AgentRun,
    model: Model,
    request: ModelRequest,
    streamed: bool = False,
    attempt: int = 1,
    fallback: bool = False,
) -> StepScope:
    """Return a context manager for the step of one attempt to send `request` to `model`."""
    if not run.invocation.services.recorder.is_active:
        return NOOP_STEP
    return run.record_step(
        model.name,
        ModelDetail,
        provider=model.provider,
        config=request.config,
        instruction=request.instruction,
        contents=tuple(request.contents),
        tools=tuple(request.tools),
        streamed=streamed,
        attempt=attempt,
        fallback=fallback,
        server_address=get_server_address(model),
    )
