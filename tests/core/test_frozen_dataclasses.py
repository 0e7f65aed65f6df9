import inspect
from dataclasses import FrozenInstanceError, asdict, dataclass, replace

import pytest

from adktrace.core.frozen_dataclasses import optimize_init


def define_range_class():
    @dataclass(frozen=True, slots=True)
    class Range:
        start: int
        stop: int = 10
        unit: str | None = None

        def __post_init__(self):
            if self.start > self.stop:
                raise ValueError("start must not exceed stop.")

    return Range


def test_optimized_init_is_equivalent_to_the_generated_init():
    original, optimized = define_range_class(), optimize_init(define_range_class())

    assert inspect.signature(optimized) == inspect.signature(original)
    assert asdict(optimized(1, unit="s")) == {"start": 1, "stop": 10, "unit": "s"}
    assert replace(optimized(1), stop=2) == optimized(1, 2)
    with pytest.raises(ValueError, match="start must not exceed stop"):
        optimized(11)
    with pytest.raises(TypeError, match=r"Range.__init__\(\) missing 1 required positional argument: 'start'"):
        optimized()
    with pytest.raises(FrozenInstanceError):
        optimized(1).start = 2
