"""A shop whose tools count their effects, and models whose responses depend only on the request."""

import asyncio

from adktrace import (
    Approval,
    Content,
    FunctionCall,
    LlmAgent,
    ModelResponse,
    Part,
    Permissions,
    ToolAccess,
    ToolContext,
    Usage,
)
from tests.runtime.helpers import RecordingRunner, assert_calls_have_responses

IDS = {"user_id": "u", "session_id": "s"}


class PlanModel:
    """Makes each batch of `(tool, args)` calls in `plan` once per session, and then replies "done".

    It keeps no position, so that any process can continue a turn. The message "chat" gets the reply "hello".
    """

    name, provider = "m", "test"

    def __init__(self, *plan, reply="done"):
        self.plan = [batch if isinstance(batch, list) else [batch] for batch in plan]
        self.reply, self.requests = reply, []

    async def generate(self, request, on_text=None):
        self.requests.append(request)
        assert_calls_have_responses(request.contents)
        position = sum(bool(content.function_calls) for content in request.contents)
        if request.contents[-1].text == "chat":
            parts = [Part("hello")]
        elif position < len(self.plan):
            parts = [
                Part(function_call=FunctionCall(name, args, f"call_{position}_{index}"))
                for index, (name, args) in enumerate(self.plan[position])
            ]
        else:
            parts = [Part(self.reply)]
        return ModelResponse(Content("model", parts), Usage(10, 1))

    def get_results(self):
        """Return the tool results in the last request."""
        return [item.response for content in self.requests[-1].contents for item in content.function_responses]


class Shop:
    """Tools that append their side effects to `effects`. `block` waits until it is cancelled, the first time."""

    def __init__(self):
        self.effects, self.is_blocked = [], asyncio.Event()

    async def look_up(self, ctx: ToolContext):
        self.effects.append("look_up")
        ctx.state["lookups"] = ctx.state.get("lookups", 0) + 1
        return "found"

    async def refund(self, amount: int):
        self.effects.append(f"refund {amount}")
        return f"refunded {amount}"

    async def block(self):
        self.effects.append("block")
        if not self.is_blocked.is_set():
            self.is_blocked.set()
            await asyncio.Event().wait()
        return "unblocked"

    def create_agent(self, *plan, name="a", tools=(), reply="done", **options):
        return LlmAgent(name, PlanModel(*plan, reply=reply), tools=[self.look_up, self.refund, *tools], **options)


LOOK_UP, REFUND, BLOCK = ("look_up", {}), ("refund", {"amount": 5}), ("block", {})


def create_runner(agent, sessions=None, suspend_for=3600, ask=("refund",), **options):
    permissions = Permissions(ask=[ToolAccess(name) for name in ask], suspend_for=suspend_for)
    return RecordingRunner(agent, session_service=sessions, permissions=permissions, **options)


async def approve_and_resume(runner, allow=True):
    """Answer the oldest pending request of the application, and resume its turn."""
    request = (await runner.approvals.list_pending())[0]
    assert await runner.approvals.answer(request.id, Approval(allow, by="lead"), **IDS)
    return await runner.resume(request.turn_id, **IDS)
