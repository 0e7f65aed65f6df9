import random

import pytest

from tests.forwarding.receiver import Receiver


@pytest.fixture
def rng(request):
    # Tests share servers, so each needs distinct ids.
    return random.Random(request.node.nodeid)


@pytest.fixture(params=["grpc", "http"])
def receiver(request):
    with Receiver(request.param) as receiver:
        yield receiver
