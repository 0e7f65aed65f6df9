"""The workload that every framework runs."""

from collections.abc import Awaitable, Callable

Turn = Callable[[], Awaitable[str]]

INSTRUCTION = "You plan trips."
PROMPT = "Plan a day in Lisbon."
CALLS = [("get_weather", {"city": "Lisbon"}), ("book_room", {"city": "Lisbon", "nights": 1})]
REPLY = "Done."
INPUT_TOKENS, OUTPUT_TOKENS = 300, 20


async def get_weather(city: str) -> dict[str, object]:
    """Look up the weather."""
    return {"city": city, "celsius": 21}


async def book_room(city: str, nights: int) -> dict[str, object]:
    """Book a room."""
    return {"city": city, "nights": nights, "booked": True}
