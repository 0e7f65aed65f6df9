import json
import pickle
from dataclasses import FrozenInstanceError, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adktrace import ReadonlyContext
from adktrace.core.immutable import FrozenDict
from adktrace.core.snapshot import ABSENT, LayeredState, materialize_state, merge_states

KEYS = [f"k{number}" for number in range(40)]
changes = st.dictionaries(st.sampled_from(KEYS), st.none() | st.integers(), max_size=4)


@given(st.integers(0, 30), st.lists(changes, max_size=12))
def test_snapshot_is_unaffected_by_later_writes(size, updates):
    expected = dict.fromkeys(KEYS[:size], 0)
    state, other_state, snapshots = LayeredState(FrozenDict(expected)), FrozenDict(other=1), []
    for update in updates:
        for key, value in update.items():
            state.put(key, ABSENT if value is None else value)
            expected = {name: item for name, item in (expected | {key: value}).items() if item is not None}
            assert state.get(key) == expected.get(key, ABSENT)
        assert state.take_snapshot() is state.take_snapshot()
        snapshots += [
            (state.take_snapshot(), expected),
            (merge_states(state.take_snapshot(), other_state), expected | other_state),
        ]
    for snapshot, expected_values in snapshots:
        assert [snapshot.get(key, "none") for key in KEYS] == [expected_values.get(key, "none") for key in KEYS]
        assert (type(materialize_state(snapshot)), materialize_state(snapshot), dict(snapshot)) == (
            FrozenDict,
            expected_values,
            expected_values,
        )


def test_context_state_is_a_cached_frozen_dict():
    ctx = ReadonlyContext(state=merge_states(FrozenDict(a=1), FrozenDict(b=2)))
    assert (type(ctx.state), json.dumps(ctx.state)) == (FrozenDict, '{"a": 1, "b": 2}')
    assert ctx.state is ctx.state
    assert pickle.loads(pickle.dumps(ctx)) == replace(ctx) == ReadonlyContext(state={"a": 1, "b": 2})
    with pytest.raises(FrozenInstanceError):
        ctx.state = {}


@given(st.lists(st.tuples(st.text("a/%2F5", max_size=4), st.text("a/%2F5", min_size=1, max_size=4)), unique=True))
def test_session_keys_are_unique(ids):
    ids = {*ids, ("a/b", "c"), ("a", "b/c"), ("a%2Fb", "c")}
    keys = {ReadonlyContext(user_id=user, session_id=session).session_key for user, session in ids}
    assert len(keys) == len(ids)
    assert {key.count("/") for key in keys} == {1}
