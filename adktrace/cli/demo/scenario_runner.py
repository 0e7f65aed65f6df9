"""Runs the demo's scenarios as turns, and records each customer's score."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, count
from math import ceil

from adktrace import InMemorySessionService, Model, ModelCallLimitError, ModelError, Monitor, RunConfig, Runner
from adktrace.cli.demo.agents import (
    CURRENT_VERSION,
    POLICY_MODEL,
    PREVIOUS_VERSION,
    STATEMENT_MODEL,
    SUPPORT_MODEL,
    create_runner,
    current_prompt_cache,
    current_scripts,
)
from adktrace.cli.demo.scenarios import HANGING_SCENARIO, PHASES, SCENARIOS, Scenario
from adktrace.testing import ScriptedModel

_TENANTS = ("globex", "initech", "acme")
_MAX_CONCURRENT_ITERATIONS = 6
# These limits bound the cost of a real model that loops, and the delay of one that calls `check_stock`.
_RUN_CONFIG = RunConfig(max_model_calls=12)
_REAL_MODEL_TURN_TIMEOUT_SECONDS = 120


@dataclass(frozen=True, slots=True)
class _Iteration:
    """One pass over the scenarios, with its own user ids and session ids."""

    index: int
    runners_by_version: Mapping[str, Runner]
    prompt_caches_by_session: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))


@dataclass(slots=True)
class ScenarioRunner:
    """Runs SCENARIOS repeatedly."""

    monitor: Monitor
    real_model: Model | None
    first_turn_id: str = ""

    async def run_turns(self, turn_count: int) -> None:
        """Run the first `turn_count` turns."""
        semaphore = asyncio.Semaphore(1 if self.real_model else _MAX_CONCURRENT_ITERATIONS)

        async def run_iteration(index: int, remaining_count: int) -> None:
            selected_scenarios = set(SCENARIOS[:remaining_count])
            async with semaphore, self._open_iteration(index, self.real_model) as iteration:
                for phase in PHASES:
                    scenarios_by_customer: dict[int, list[Scenario]] = {}
                    for scenario in filter(selected_scenarios.__contains__, phase):
                        scenarios_by_customer.setdefault(scenario.customer_number, []).append(scenario)
                    groups = scenarios_by_customer.values()
                    await asyncio.gather(*(self._run_scenarios(iteration, group) for group in groups))

        remaining_counts = range(turn_count, 0, -len(SCENARIOS))
        await asyncio.gather(*(run_iteration(*arguments) for arguments in enumerate(remaining_counts)))

    async def run_forever(self, completed_turn_count: int, interval_seconds: float) -> None:
        """Run one turn every `interval_seconds`, starting with the iteration after `completed_turn_count` turns."""
        for index in count(ceil(completed_turn_count / len(SCENARIOS))):
            async with self._open_iteration(index, self.real_model) as iteration:
                for scenario in chain.from_iterable(PHASES):
                    await asyncio.gather(asyncio.sleep(interval_seconds), self._run_scenarios(iteration, [scenario]))

    async def run_hanging_turn(self) -> None:
        """Run a turn that never ends. Its model is always scripted, so that it calls the tool that hangs."""
        async with self._open_iteration(0, None) as iteration:
            await self._run_turn(iteration, HANGING_SCENARIO)

    @asynccontextmanager
    async def _open_iteration(self, index: int, real_model: Model | None) -> AsyncIterator[_Iteration]:
        sessions = InMemorySessionService()
        async with AsyncExitStack() as stack:
            runners_by_version = {
                version: await stack.enter_async_context(create_runner(self.monitor, real_model, version, sessions))
                for version in (PREVIOUS_VERSION, CURRENT_VERSION)
            }
            yield _Iteration(index, runners_by_version)

    async def _run_scenarios(self, iteration: _Iteration, scenarios: Sequence[Scenario]) -> None:
        for scenario in scenarios:
            # These failures are recorded in the turn's trace, where the demo shows them.
            with suppress(ModelError, ModelCallLimitError, TimeoutError):
                async with asyncio.timeout(_REAL_MODEL_TURN_TIMEOUT_SECONDS if self.real_model else None):
                    await self._run_turn(iteration, scenario)

    async def _run_turn(self, iteration: _Iteration, scenario: Scenario) -> None:
        runner = iteration.runners_by_version[scenario.version]
        id_suffix = 100 * (iteration.index + 1) + scenario.customer_number
        user_id, session_id = f"customer-{id_suffix}", f"{scenario.topic}-{id_suffix}"
        current_prompt_cache.set(iteration.prompt_caches_by_session[session_id])
        current_scripts.set(
            {
                SUPPORT_MODEL: ScriptedModel(scenario.support_script),
                POLICY_MODEL: ScriptedModel(scenario.policy_script),
                STATEMENT_MODEL: ScriptedModel(scenario.statement_script),
            }
        )
        labels = {"tenant": _TENANTS[scenario.customer_number % len(_TENANTS)]}
        async with runner.stream(scenario.message, user_id, session_id, config=_RUN_CONFIG, labels=labels) as events:
            async for event in events:
                if iteration.index == 0 and scenario is SCENARIOS[0]:
                    self.first_turn_id = event.turn_id
                if scenario.client_disconnects and event.partial:
                    return
        # A scripted score says nothing about a real model's reply.
        if self.real_model is None:
            is_liked = scenario.complaint is None
            await runner.record_score(event.turn_id, "thumbs", is_liked, scenario.complaint, user_id, session_id)
        # The next turn's prompt reports finished tasks, so its token count would otherwise depend on timing.
        for task in await runner.tasks.list(user_id, session_id):
            await runner.tasks.wait(task.id)
