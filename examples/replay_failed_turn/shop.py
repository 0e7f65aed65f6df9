"""A support agent whose `find_order` tool fails for an order id that is written in lower case."""

from adktrace import CallbackContext, DatabaseSessionService, LlmAgent, Runner, ToolContext
from adktrace.testing import ScriptedModel, call, say

ORDERS = {"A-1001": "shipped"}


def find_order(order_id: str, ctx: ToolContext) -> dict[str, str]:
    """Look up the status of an order."""
    ctx.state["status"] = ORDERS[order_id]
    return {"status": ctx.state["status"]}


def add_receipt(ctx: CallbackContext) -> str:
    """Append the order's status to the reply."""
    return f"Order status: {ctx.state['status']}."


model = ScriptedModel([call("find_order", {"order_id": "a-1001"}), say("I have looked it up.")])
agent = LlmAgent("support", model, "Help with orders.", tools=[find_order], after_agent_callback=add_receipt)


def create_runner() -> Runner:
    """Return the runner, whose sessions are in `sessions.db`."""
    return Runner(agent, session_service=DatabaseSessionService("sqlite:///sessions.db"))


if __name__ == "__main__":
    try:
        print(create_runner().run_sync("Where is my order a-1001?").text)
    except KeyError as error:
        print(f"Failed turn: {vars(error)['turn_id']}")
