"""The data sources that the API routes and the page routes receive as a dependency."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Request

from adktrace.sidecar.config import ServiceSettings
from adktrace.sidecar.debugger.filter_input import resolve_filters
from adktrace.sidecar.debugger.suspensions import summarize_approvals
from adktrace.sidecar.debugger.transcript import add_transcript
from adktrace.sidecar.debugger.turn_detail import build_turn_detail, find_turn_span
from adktrace.sidecar.live import LiveSteps
from adktrace.sidecar.live.sampled_sidecars import SampledSidecars
from adktrace.sidecar.storage.base import TraceReader, TurnWithSpans
from adktrace.sidecar.storage.queries import ArtifactQuery, QueryParams, SessionQuery
from adktrace.sidecar.storage.results.steps import ArtifactHistory, Sampling
from adktrace.sidecar.storage.results.turns import Session, TurnDetail, TurnSpan

NOT_FOUND_HINT = "Its retention period may have expired, or it may have been sent to another sidecar."


@dataclass(frozen=True, slots=True)
class DataSources:
    """The stored traces and the open steps.

    Each method raises a 404 HTTPException if there is no result. An `id` is a turn, invocation or trace id.
    """

    reader: TraceReader
    live_steps: LiveSteps
    settings: ServiceSettings
    sampled_sidecars: SampledSidecars | None = None

    def get_sampling(self) -> Sampling:
        """Return the sidecars that forward only a sample to this server. A sidecar has none."""
        return Sampling(self.sampled_sidecars.list_sidecars() if self.sampled_sidecars else [])

    def resolve_filters[T: QueryParams](self, params: T) -> T:
        """Return `params` with the stored ids and names in place of pasted ones."""
        return resolve_filters(self.reader, params)

    def get_stored_turn(self, id: str) -> TurnWithSpans:
        """Return the turn `id` with its stored spans."""
        stored_turn = self.reader.get_turn(id) or self.reader.get_turn(id.strip())
        if stored_turn is None and len(matches := self.reader.search_id(id).turns) == 1:
            stored_turn = self.reader.get_turn(matches[0].turn_id)
        return _require_result(stored_turn, _describe_turn(id))

    def get_turn_detail(self, id: str) -> TurnDetail:
        """Return the turn `id` with its stored spans and its open steps."""
        # Read first, so that a step that ends between the two reads appears in at least one of them.
        open_steps = self.live_steps.list_steps()
        stored_turn = self.get_stored_turn(id)
        detail = build_turn_detail(stored_turn, open_steps, self.settings.jaeger_url)
        detail.approvals = summarize_approvals(stored_turn, self.live_steps.approvals)
        return detail

    def get_turn_span(self, id: str, span_id: str) -> TurnSpan:
        """Return the stored span or open step `span_id` of the turn `id`."""
        turns = _require_result(
            self.reader.find_turns(id) or self.reader.find_turns(id.strip()) or None, _describe_turn(id)
        )
        span = find_turn_span(self.reader, turns[0], span_id, self.live_steps.list_steps())
        return _require_result(span, f"step with the span id {span_id[:200]!r}")

    def get_session(self, params: SessionQuery) -> Session:
        """Return the session that `params` identifies."""
        session = _require_result(self.reader.get_session(params), f"session with the id {params.session[:200]!r}")
        add_transcript(self.reader, params, session)
        return session

    def get_artifact_history(self, params: ArtifactQuery) -> ArtifactHistory:
        """Return the history of the artifact that `params` identifies."""
        return _require_result(self.reader.get_artifact_history(params), f"artifact named {params.name[:200]!r}")


def _require_result[T](result: T | None, description: str) -> T:
    """Return `result`. If it is None, raise a 404 HTTPException that names `description`."""
    if result is None:
        raise HTTPException(404, f"There is no {description}. {NOT_FOUND_HINT}")
    return result


def _describe_turn(id: str) -> str:
    return f"turn with the turn, invocation or trace id {id[:200]!r}"


async def _get_sources(request: Request) -> DataSources:
    sources: DataSources = request.app.state.sources
    return sources


Sources = Annotated[DataSources, Depends(_get_sources)]
