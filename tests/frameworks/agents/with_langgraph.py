"""LangGraph, with OpenInference's instrumentation of LangChain."""

from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from script import FAIL, PRIVATE, PROMPT, SAY, get_weather, raise_error, script

CONFIG = {"configurable": {"thread_id": "monday"}, "metadata": {"user_id": "ada"}}
INPUT = {"messages": [{"role": "user", "content": PROMPT}]}


class Model(BaseChatModel):
    model_name: str = "gpt-4o"
    _llm_type = "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        calls, usage = script.pop_step()
        call_number = script.counts["model_calls"]
        message = AIMessage(
            PRIVATE,
            tool_calls=[
                {"name": name, "args": arguments, "id": f"call-{call_number}-{index}"}
                for index, (name, arguments) in enumerate(calls)
            ],
            usage_metadata={
                "input_tokens": usage["input_tokens"],
                "output_tokens": usage["output_tokens"],
                "total_tokens": usage["input_tokens"] + usage["output_tokens"],
                "input_token_details": {"cache_read": usage["cached"]},
                "output_token_details": {"reasoning": usage["reasoning"]},
            },
        )
        return ChatResult(generations=[ChatGeneration(message=message)])


async def ask_agent(city: str) -> str:
    """Delegate to another agent."""
    script.add_counts(tool_calls=1)
    return (await create_agent(Model(), [get_weather], name="booker").ainvoke(INPUT))["messages"][-1].content


def book_hotel(city: str) -> str:
    """Book a hotel after a person approves."""
    interrupt("Book it?")
    script.add_counts(tool_calls=1)
    return "booked"


def create_planner(**options):
    return create_agent(Model(), [get_weather, raise_error, ask_agent, book_hotel], name="planner", **options)


async def run_delegation():
    script.set_steps(["get_weather", "raise_error"], ["ask_agent"], ["get_weather"], SAY, SAY)
    await create_planner(middleware=[ToolRetryMiddleware(max_retries=0)]).ainvoke(INPUT, CONFIG)


async def run_streaming():
    script.set_steps(["get_weather"], SAY)
    async for _ in create_planner().astream(INPUT, CONFIG):
        pass


async def run_model_failure():
    script.set_steps(["get_weather"], FAIL)
    await create_planner().ainvoke(INPUT, CONFIG)


async def run_tool_failure():
    script.set_steps(["raise_error"])
    await create_planner().ainvoke(INPUT, CONFIG)


async def run_approval():
    script.set_steps(["book_hotel"], SAY)
    planner = create_planner(checkpointer=InMemorySaver())
    await planner.ainvoke(INPUT, CONFIG)
    await planner.ainvoke(Command(resume=True), CONFIG)


async def run_state_graph():
    async def call_model(state):
        return {"messages": [await Model().ainvoke(state["messages"])]}

    script.set_steps(SAY)
    graph = StateGraph(MessagesState).add_node("agent", call_model).add_edge(START, "agent")
    await graph.compile(name="planner").ainvoke(INPUT, CONFIG)


script.run_scenarios(run_delegation, run_streaming, run_model_failure, run_tool_failure, run_approval, run_state_graph)
