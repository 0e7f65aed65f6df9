"""Converts a session's events to the messages that are sent to one agent's model."""

import json
from collections.abc import Iterable, Sequence

from adktrace.core.content import Content, FunctionResponse, Part
from adktrace.core.events import Event

INTERRUPTED_RESULT = {"error": "The call was interrupted before it answered. It may or may not have taken effect."}
PENDING_RESULT = {
    "status": "pending",
    "message": "The call is pending: it waits for a person's approval, and continues by itself. Do not call it again.",
}
_CONTINUE_MESSAGE = Content("user", (Part("Continue, following your instructions."),))


class History:
    """The messages of one agent and branch, in which each tool call is directly followed by its result.

    Each event is converted once per invocation.

    Args:
        stored_events: The events of earlier invocations.
        new_events: The current invocation's events. The caller appends to this sequence.
        agent_name: The agent whose model receives the messages.
        branch: The agent's parallel branch.
        window: The number of earlier turns to include, or None for all.

    Attributes:
        contents: The messages.
        event_ids: The id of each message's event. A tool result has the id of its call's event.
        input_tokens: The input token count of the agent's most recent model call.
        source: The values of `agent_name`, `branch` and `window`.
        read_count: The number of `new_events` that have been converted.
    """

    __slots__ = (
        "_agent_name",
        "_branch",
        "_new_events",
        "_pending_result_index",
        "contents",
        "event_ids",
        "input_tokens",
        "read_count",
        "source",
    )

    def __init__(
        self,
        stored_events: Sequence[Event],
        new_events: Sequence[Event],
        agent_name: str,
        branch: str,
        window: int | None,
    ) -> None:
        self._new_events = new_events
        self._agent_name = agent_name
        self._branch = branch
        self.source = agent_name, branch, window
        self.read_count = 0
        self._pending_result_index: int | None = None
        self.contents: list[Content] = []
        self.event_ids: list[str] = []
        self.input_tokens = 0
        if stored_events:
            self._load_stored_events(stored_events, window)

    def read_new_events(self) -> None:
        """Convert the events that were appended since the last call."""
        self._add_events(self._new_events[self.read_count :])
        self.read_count = len(self._new_events)
        self._mark_pending_calls_interrupted()

    def build_messages(self) -> tuple[Content, ...]:
        """Return the messages for the next model request."""
        self.read_new_events()
        contents = self.contents
        # Providers require that the first message is the user's and that the last is not the model's.
        if contents and contents[0].role == "user" and contents[-1].role != "model":
            return tuple(contents)
        prefix = () if contents and contents[0].role == "user" else (_CONTINUE_MESSAGE,)
        suffix = (_CONTINUE_MESSAGE,) if contents and contents[-1].role == "model" else ()
        return (*prefix, *contents, *suffix)

    def _load_stored_events(self, events: Sequence[Event], window: int | None) -> None:
        """Convert `events`, reading backwards only as far as `window` or the most recent summary requires."""
        selected_events: list[Event] = []
        summary, turn_id, turn_count = None, None, 0
        for event in reversed(events):
            if event.turn_id != turn_id:
                turn_id, turn_count = event.turn_id, turn_count + 1
                if window is not None and turn_count > window:
                    break
            if summary is not None and event.id == summary.summarizes_through:
                break
            if event.summarizes_through is None:
                selected_events.append(event)
            elif summary is None and self._is_applicable_summary(event):
                summary = event
        if summary is not None:
            self._apply_summary(summary, 0)
        self._add_events(reversed(selected_events))

    def _add_events(self, events: Iterable[Event]) -> None:
        contents, event_ids, agent_name = self.contents, self.event_ids, self._agent_name
        for event in events:
            content = event.content
            if content is None or not content.parts or (event.branch and self._is_sibling_branch(event.branch)):
                continue
            if event.summarizes_through is not None:
                if self._is_applicable_summary(event) and event.summarizes_through in event_ids:
                    self._apply_summary(event, len(event_ids) - event_ids[::-1].index(event.summarizes_through))
            elif content.role == "user" or event.author != agent_name:
                if content.role != "user":
                    content = Content("user", format_as_context(event.author, content))
                contents.append(content)
                event_ids.append(event.id)
            elif event.call_event_id is not None:
                self._replace_results(event, content)
            elif content.role == "tool":
                if self._pending_result_index is not None:
                    contents[self._pending_result_index], self._pending_result_index = content, None
            else:
                self._add_model_message(event, content)

    def _add_model_message(self, event: Event, content: Content) -> None:
        if self._pending_result_index is not None:
            self._mark_pending_calls_interrupted()
        if event.usage is not None:
            self.input_tokens = event.usage.input_tokens
        self.contents.append(content)
        self.event_ids.append(event.id)
        for part in content.parts:
            if part.function_call is not None:
                # The message is repeated as a placeholder for its results, so no message can come between the two.
                self._pending_result_index = len(self.contents)
                self.contents.append(content)
                self.event_ids.append(event.id)
                return

    def _replace_results(self, event: Event, content: Content) -> None:
        """Put the late results in `content` directly after their calls, and report them if other messages follow."""
        self._mark_pending_calls_interrupted()
        contents, responses = self.contents, content.function_responses
        for index in reversed(range(len(contents))):
            if self.event_ids[index] == event.call_event_id and contents[index].role == "tool":
                previous_responses, contents[index] = contents[index].function_responses, content
                if index == len(contents) - 1:
                    return
                responses = [response for response in responses if response not in previous_responses]
                break
        parts = [
            Part(f"[system] The earlier call of {item.name} has ended. Its result: {_format_json(item.response)}\n")
            for item in responses
            if item.response != PENDING_RESULT
        ]
        if parts:
            contents.append(Content("user", parts))
            self.event_ids.append(event.id)

    def _mark_pending_calls_interrupted(self) -> None:
        index = self._pending_result_index
        if index is not None:
            parts = [
                Part(function_response=FunctionResponse(call.name, INTERRUPTED_RESULT, call.id))
                for call in self.contents[index].function_calls
            ]
            self.contents[index], self._pending_result_index = Content("tool", parts), None

    def _apply_summary(self, summary: Event, message_count: int) -> None:
        """Replace the first `message_count` messages with `summary`."""
        assert summary.content is not None
        self.contents[:message_count] = [summary.content]
        self.event_ids[:message_count] = [summary.summarizes_through or ""]
        self.input_tokens = 0

    def _is_applicable_summary(self, event: Event) -> bool:
        return event.author == self._agent_name and event.branch == self._branch

    def _is_sibling_branch(self, branch: str) -> bool:
        """Return whether `branch` first differs from this branch at a child segment.

        The segments of a branch alternate between a parallel agent and one of its children.
        """
        for depth, (other, segment) in enumerate(zip(branch.split("/"), self._branch.split("/"), strict=False)):
            if other != segment:
                return depth % 2 == 1
        return False


def _format_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def format_as_context(author: str, content: Content) -> list[Part]:
    """Format `content` as text attributed to `author`.

    The receiving model does not have the author's tools and may use a different provider.
    """
    parts = []
    for part in content.parts:
        if part.function_call is not None:
            args = _format_json(part.function_call.args)
            parts.append(Part(f"[{author}] called {part.function_call.name} with: {args}\n"))
        elif part.function_response is not None:
            result = _format_json(part.function_response.response)
            parts.append(Part(f"[{author}] got from {part.function_response.name}: {result}\n"))
        elif part.inline_data is not None:
            parts.append(Part(inline_data=part.inline_data))
        elif part.text and not part.thought:
            parts.append(Part(f"[{author}] said: {part.text}\n"))
    return parts or [Part(f"[{author}] said nothing.\n")]
