"""A monitor that records every step."""

from collections.abc import Iterable

from adktrace.core.monitoring import Monitor, ReadonlyContext
from adktrace.core.steps import Step, StepKind


class RecordingMonitor(Monitor):
    """A monitor that records every step for assertions.

    Attributes:
        started: The steps at their start, in start order.
        steps: The steps at their end, in end order.
        contexts: The context at the end of each step, by step id.
    """

    def __init__(self) -> None:
        self.started: list[Step] = []
        self.steps: list[Step] = []
        self.contexts: dict[int, ReadonlyContext] = {}

    def on_start(self, ctx: ReadonlyContext, step: Step) -> None:
        """Append `step` to `started`.

        Args:
            ctx: The context at the start of the step.
            step: The step that started.
        """
        self.started.append(step)

    def on_end(self, ctx: ReadonlyContext, step: Step) -> None:
        """Append `step` to `steps`, and store `ctx` in `contexts`.

        Args:
            ctx: The context at the end of the step.
            step: The step that ended.
        """
        self.steps.append(step)
        self.contexts[step.id] = ctx

    def of_kind(self, kind: StepKind) -> list[Step]:
        """Filter the ended steps by kind.

        Args:
            kind: A step kind, such as "tool".

        Returns:
            The matching steps, in end order.
        """
        return [step for step in self.steps if step.kind == kind]

    def tree(self) -> str:
        """Format the steps as a tree.

        Returns:
            One indented line per step, in start order, with its kind, its name and any outcome other than "ok".
        """
        outcomes = {step.id: step.outcome for step in self.steps}
        children: dict[int | None, list[Step]] = {}
        for step in self.started:
            children.setdefault(step.parent_id, []).append(step)

        def format_subtree(parent_id: int | None, indent: str) -> Iterable[str]:
            for step in children.get(parent_id, ()):
                outcome = outcomes.get(step.id, "open")
                yield indent + " ".join(filter(None, (step.kind, step.name, "" if outcome == "ok" else f"[{outcome}]")))
                yield from format_subtree(step.id, indent + "  ")

        return "\n".join(format_subtree(None, ""))
