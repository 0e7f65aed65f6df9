"""Agents with scripted models, a runner that records its steps, and accessors for the results."""

import asyncio
from textwrap import dedent

from adktrace import LlmAgent, Runner
from adktrace.testing import RecordingMonitor, ScriptedModel, call, say


def create_agent(name, *script, repeat=False, **options):
    """Create an LlmAgent whose model, named "m", returns the responses in `script`."""
    return LlmAgent(name=name, model=ScriptedModel(script, repeat=repeat, name="m"), **options)


def create_tool_agent(tool, args=None, **options):
    """Create an agent that, in every turn, calls `tool` with `args` and then replies "done"."""
    name = tool.declaration.name if hasattr(tool, "declaration") else tool.__name__
    return create_agent("a", call(name, args), say("done"), repeat=True, tools=[tool], **options)


class RecordingRunner(Runner):
    """A Runner that records its steps in `monitor`, and defaults to user "u" and session "s"."""

    def __init__(self, agent, monitors=(), **options):
        self.monitor = RecordingMonitor()
        super().__init__(agent, app_name="app", monitors=[*monitors, self.monitor], **options)

    async def run_turn(self, message="hi", **options):
        return await self.run(message, **{"user_id": "u", "session_id": "s", **options})

    async def load_session(self, session_id="s", user_id="u"):
        return await self.get_session(user_id=user_id, session_id=session_id)

    def assert_tree(self, expected):
        """Assert that the step tree equals `expected`, and that every started step ended exactly once."""
        assert self.monitor.tree() == dedent(expected).strip()
        assert sorted(step.id for step in self.monitor.steps) == [step.id for step in self.monitor.started]

    def get_outcomes(self, kind):
        return [step.outcome for step in self.monitor.of_kind(kind)]


def get_tool_results(turn):
    contents = [event.content for event in turn.events if event.content]
    return [response.response for content in contents for response in content.function_responses]


def get_request_texts(agent, index=-1):
    """Return the text of each message in the request at `index` that the model of `agent` received."""
    return [content.text for content in agent.model.requests[index].contents]


def assert_calls_have_responses(contents):
    """Assert that `contents` starts with a user message, and that each function call is followed by its response."""
    for index, content in enumerate(contents):
        call_ids = [function_call.id for function_call in contents[index - 1].function_calls] if index else []
        assert [response.id for response in content.function_responses] == call_ids
    assert contents[0].role == "user"
    assert not contents[-1].function_calls


class BlockingTool:
    """A tool named `wait_for_release` that blocks until it is cancelled or `release` is set."""

    __name__ = "wait_for_release"

    def __init__(self):
        self.started, self.release, self.cancelled = asyncio.Event(), asyncio.Event(), False

    async def __call__(self):
        self.started.set()
        try:
            await self.release.wait()
        except asyncio.CancelledError:
            self.cancelled = True
            raise
        return "released"
