"""Selection of the messages to index, and BM25 ranking of matches."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from heapq import nlargest
from math import log
from typing import NamedTuple

from adktrace.core.events import Event
from adktrace.services.memory.base import Memory
from adktrace.services.memory.tokenizer import tokenize_text
from adktrace.services.types import Session

_BM25_K1 = 1.2
_BM25_B = 0.75


class IndexedMessage(NamedTuple):
    """A message and the frequency of each of its terms. The field order is a stored format."""

    text: str
    author: str
    session_id: str
    timestamp: float
    term_counts: dict[str, int]

    @classmethod
    def from_event(cls, session: Session, event: Event) -> IndexedMessage:
        """Tokenize `event`, which belongs to `session`."""
        text = event.text
        return cls(text, event.author, session.key.session_id, event.timestamp, Counter(tokenize_text(text)))


def select_indexable_events(session: Session) -> Iterator[Event]:
    """Return the complete text events of `session`, excluding summaries, which duplicate other events."""
    return (event for event in session.events if event.text and not event.partial and not event.summarizes_through)


def rank_matches(matches: Collection[IndexedMessage], query_terms: Sequence[str], limit: int) -> list[Memory]:
    """Return the `limit` best `matches` by BM25 score, with ties ordered newest first.

    The statistics come from `matches` only, so other users' messages never affect a score.
    """
    if not matches:
        return []
    document_counts = Counter(term for message in matches for term in query_terms if term in message.term_counts)
    idf_by_term = {term: log(1 + len(matches) / count) for term, count in document_counts.items()}
    mean_length = sum(sum(message.term_counts.values()) for message in matches) / len(matches)

    def compute_score(message: IndexedMessage) -> float:
        length_norm = _BM25_K1 * (1 - _BM25_B + _BM25_B * sum(message.term_counts.values()) / mean_length)
        counts = ((term, message.term_counts.get(term, 0)) for term in query_terms)
        return sum(idf_by_term[term] * count / (count + length_norm) for term, count in counts if count)

    ranked = nlargest(limit, matches, key=lambda message: (compute_score(message), message.timestamp))
    return [
        Memory(match.text, match.author, match.session_id, match.timestamp, compute_score(match)) for match in ranked
    ]
