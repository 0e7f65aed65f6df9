"""The demo application: two releases of three agents, with simulated models, permissions and a simulated prompter."""

import asyncio
import json
import re
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace

from adktrace import (
    Approval,
    CallbackContext,
    Content,
    InMemorySessionService,
    LlmAgent,
    Model,
    ModelRequest,
    ModelResponse,
    Monitor,
    PermissionRequest,
    Permissions,
    RetryPolicy,
    Runner,
    ToolAccess,
    Usage,
    WebAccess,
)
from adktrace.cli.demo import tools
from adktrace.core.ids import generate_id
from adktrace.core.model import TextSink
from adktrace.testing import ScriptedModel

SERVICE_NAME = "support-desk"
PREVIOUS_VERSION, CURRENT_VERSION = "1.4.0", "1.5.0"

current_scripts: ContextVar[Mapping[SimulatedModel, ScriptedModel]] = ContextVar("current_scripts")
"""The responses of each model in the current turn."""

current_prompt_cache: ContextVar[set[str]] = ContextVar("current_prompt_cache")
"""The instructions that the simulated provider has cached for the current session."""

_SUPPORT_INSTRUCTION = "You work at a shop's support desk. Use your tools, and answer briefly in {language}."
_SUPPORT_INSTRUCTIONS = {
    PREVIOUS_VERSION: _SUPPORT_INSTRUCTION,
    CURRENT_VERSION: f"{_SUPPORT_INSTRUCTION} Check each help article against the policy.",
}
_CHARACTERS_PER_TOKEN = 4
_MIN_TOKENS_PER_MESSAGE = 85
_TOKENS_PER_TOOL_CALL = 45
_CHUNK_INTERVAL_SECONDS = 0.004
_MAX_REFUND_USD = 200


@dataclass(frozen=True, slots=True)
class SimulatedModel:
    """A model that adds latency and token usage to the responses in `current_scripts`.

    `name` is a real model's, so that list prices apply to the simulated tokens.
    """

    name: str
    provider: str
    prompt_tokens: int
    latency_seconds: float
    caches_prompt: bool = False
    reasoning_tokens: int = 0

    async def generate(self, request: ModelRequest, on_text: TextSink | None = None) -> ModelResponse:
        """Return the next scripted response, and stream its text to `on_text`."""

        async def emit_chunk(chunk: str) -> None:
            if on_text is not None:
                await on_text(chunk)
            await asyncio.sleep(_CHUNK_INTERVAL_SECONDS)

        await asyncio.sleep(self.latency_seconds)
        response = await current_scripts.get()[self].generate(request, emit_chunk)
        return replace(
            response,
            usage=self._simulate_usage(request, response),
            id=generate_id(),
            model=self.name,
            time_to_first_chunk=None if on_text is None else self.latency_seconds + (response.time_to_first_chunk or 0),
        )

    def _simulate_usage(self, request: ModelRequest, response: ModelResponse) -> Usage:
        cached_tokens = self.prompt_tokens if self.caches_prompt else 0
        cache = current_prompt_cache.get()
        is_cached = request.instruction in cache
        cache.add(request.instruction)
        tool_call_tokens = _TOKENS_PER_TOOL_CALL * len(response.content.function_calls)
        return Usage(
            input_tokens=self.prompt_tokens + sum(map(_estimate_tokens, request.contents)),
            output_tokens=len(response.text) // _CHARACTERS_PER_TOKEN + tool_call_tokens + self.reasoning_tokens,
            cache_read_tokens=cached_tokens if is_cached else 0,
            cache_write_tokens=0 if is_cached else cached_tokens,
            reasoning_tokens=self.reasoning_tokens,
        )


def _estimate_tokens(message: Content) -> int:
    result_length = sum(len(str(result.response)) for result in message.function_responses)
    return max(_MIN_TOKENS_PER_MESSAGE, result_length // _CHARACTERS_PER_TOKEN)


SUPPORT_MODEL = SimulatedModel(
    "claude-sonnet-4-5", "anthropic", prompt_tokens=1800, latency_seconds=0.05, caches_prompt=True
)
POLICY_MODEL = SimulatedModel(
    "gemini-2.5-flash", "gcp.gemini", prompt_tokens=3200, latency_seconds=0.09, reasoning_tokens=240
)
STATEMENT_MODEL = SimulatedModel("in-house-8b", "self-hosted", prompt_tokens=600, latency_seconds=0.12)
"""A model that has no list price."""


def create_runner(monitor: Monitor, real_model: Model | None, version: str, sessions: InMemorySessionService) -> Runner:
    """Return the runner of `version`. Every agent uses `real_model`, or a simulated model if it is None."""
    policy = LlmAgent(
        "policy",
        real_model or POLICY_MODEL,
        "Returns are free for 30 days. Damaged goods are refunded in full. Answer in one sentence.",
        description="Answers questions about the shop's returns policy.",
    )
    statements = LlmAgent(
        "statements",
        real_model or STATEMENT_MODEL,
        "Save the statement, then say that it is ready.",
        description="Prepares a statement of a customer's orders.",
        tools=[tools.save_statement],
        background=True,
    )
    support = LlmAgent(
        "support",
        real_model or SUPPORT_MODEL,
        _SUPPORT_INSTRUCTIONS[version],
        tools=[
            *(tools.look_up_order, tools.track_parcel, tools.issue_refund, tools.change_address, tools.find_invoices),
            *(tools.check_stock, tools.export_customers, tools.write_notes, tools.read_notes, tools.set_language),
            *(tools.search_help, policy, statements),
        ],
        before_agent_callback=load_preferences,
        retry=RetryPolicy() if real_model else RetryPolicy(attempts=2, initial_delay=0.1),
    )
    permissions = Permissions(
        allow=[WebAccess(f"{tools.ORDERS_API_URL}/orders/*")],
        deny=[ToolAccess("export_customers")],
        prompter=simulate_approval,
        timeout=2,
    )
    return Runner(
        support,
        SERVICE_NAME,
        session_service=sessions,
        monitors=[monitor],
        permissions=permissions,
        task_kinds={"send_receipt": tools.send_receipt},
        labels={"version": version},
    )


async def load_preferences(ctx: CallbackContext) -> None:
    """Initialize the state key `language` from the user's preferences artifact."""
    if "language" not in ctx.state:
        artifact = await ctx.load_artifact(tools.PREFERENCES_ARTIFACT)
        ctx.state["language"] = json.loads(artifact.text)["language"] if artifact and artifact.text else "English"


async def simulate_approval(request: PermissionRequest) -> Approval:
    """Approve refunds up to _MAX_REFUND_USD and deny larger ones. Any other `request` times out."""
    refund_match = re.match(r"Refund \$(\d+)", request.reason)
    if refund_match is None:
        return await asyncio.Future[Approval]()
    if int(refund_match[1]) > _MAX_REFUND_USD:
        await asyncio.sleep(0.15)
        return Approval(False, by="finance-approver")
    await asyncio.sleep(0.8)
    return Approval(True, remember="session", by="support-lead")
