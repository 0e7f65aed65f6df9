"""The demo agents' tools. The shop's systems are simulated, and no tool uses the network."""

import asyncio
import json
from typing import Any

from adktrace import FileAccess, Part, TaskContext, TaskSpec, ToolContext, WebAccess

ORDERS_API_URL = "https://orders.shop.example"
PAYMENTS_API_URL = "https://payments.shop.example"
NOTES_ARTIFACT = "case-notes.md"
PREFERENCES_ARTIFACT = "user:preferences.json"

_ORDERS = {
    "A-1001": {"item": "kettle", "total": 64, "status": "delivered", "carrier": "road"},
    "A-1002": {"item": "desk lamp", "total": 38, "status": "shipped", "carrier": "road"},
    "A-1003": {"item": "headphones", "total": 129, "status": "shipped", "carrier": "air"},
    "A-1004": {"item": "keyboard", "total": 89, "status": "shipped", "carrier": "air"},
    "A-1005": {"item": "laptop", "total": 1450, "status": "delivered", "carrier": "road"},
}

_HELP_ARTICLES = {
    "shipping": "Orders ship within two working days.",
    "returns": "Print a label on the order's page.",
    "payment": "We accept cards and bank transfers.",
    "account": "Reset a password on the sign-in page.",
    "terms": "".join(f"Clause {number}: the shop and the customer agree as follows. " for number in range(1, 1601)),
}

Result = dict[str, Any]


async def look_up_order(order_id: str, ctx: ToolContext) -> Result:
    """Find an order by its id, such as A-1001."""
    if not await ctx.request_permission(WebAccess(f"{ORDERS_API_URL}/orders/{order_id}"), "Read the order"):
        return {"error": "The order may not be read."}
    await asyncio.sleep(0.03)
    if order_id not in _ORDERS:
        return {"error": f"There is no order {order_id}."}
    ctx.state["order_id"] = order_id
    return _ORDERS[order_id]


async def track_parcel(order_id: str) -> Result:
    """Get the location of an order's parcel from the carrier."""
    await asyncio.sleep(0.06)
    if _ORDERS[order_id]["carrier"] == "air":
        raise ConnectionError(f"The carrier's tracking service answered 503 for order {order_id}.")
    return {"location": "local depot", "arrives": "tomorrow"}


async def issue_refund(order_id: str, amount: int, ctx: ToolContext) -> Result:
    """Refund `amount` US dollars for an order."""
    reason = f"Refund ${amount} for order {order_id}"
    if not await ctx.request_permission(WebAccess(f"{PAYMENTS_API_URL}/refunds", "POST"), reason):
        return {"error": "The refund was not approved."}
    await asyncio.sleep(0.04)
    ctx.state["refunded"] = ctx.state.get("refunded", 0) + amount
    await ctx.save_artifact("receipt.txt", Part(f"Order {order_id}: ${ctx.state['refunded']} refunded in all."))
    await ctx.spawn_task(TaskSpec("send_receipt", f"Send the receipt for {order_id}"))
    return {"refunded": amount}


async def send_receipt(params: dict[str, Any], ctx: TaskContext) -> Result:
    """Send the session's receipt to the customer, as a background task."""
    receipt = await ctx.load_artifact("receipt.txt")
    await asyncio.sleep(0.08)
    return {"sent": receipt is not None}


async def change_address(order_id: str, address: str, ctx: ToolContext) -> Result:
    """Change the delivery address of a shipped order."""
    access = WebAccess(f"{ORDERS_API_URL}/orders/{order_id}/address", "PUT")
    if not await ctx.request_permission(access, f"Redirect order {order_id}, which has shipped"):
        return {"error": "The change was not approved."}
    return {"address": address}


async def search_help(topic: str) -> Result:
    """Search the help center for the article on `topic`, such as shipping."""
    await asyncio.sleep(0.02)
    return {"article": _HELP_ARTICLES.get(topic)}


async def find_invoices(year: int) -> Result:
    """Search the archive for the customer's invoices of `year`."""
    await asyncio.sleep(1.5)
    return {"year": year, "invoices": 7}


async def check_stock(item: str) -> Result:
    """Get the quantity of `item` in the warehouse."""
    warehouse_response: asyncio.Future[int] = asyncio.Future()
    return {"item": item, "in_stock": await warehouse_response}  # The future never resolves, and has no timeout.


async def export_customers() -> Result:
    """Export the details of every customer."""
    return {"customers": 48_210}


async def write_notes(text: str, ctx: ToolContext) -> Result:
    """Replace the notes on this case."""
    if not await ctx.request_permission(FileAccess(NOTES_ARTIFACT, "write"), "Keep notes on the case"):
        return {"error": "The notes may not be written."}
    return {"version": await ctx.save_artifact(NOTES_ARTIFACT, Part(text))}


async def read_notes(ctx: ToolContext) -> Result:
    """Read the notes on this case, and list its files."""
    notes = await ctx.load_artifact(NOTES_ARTIFACT)
    return {"notes": notes and notes.text, "files": await ctx.list_artifacts()}


async def set_language(language: str, ctx: ToolContext) -> Result:
    """Save `language` as the customer's preferred language."""
    ctx.state["language"] = language
    return {"version": await ctx.save_artifact(PREFERENCES_ARTIFACT, Part(json.dumps({"language": language})))}


async def save_statement(ctx: ToolContext) -> Result:
    """Save a statement of the customer's orders."""
    rows = [f"{order_id},{order['item']},{order['total']}\n" for order_id, order in _ORDERS.items()]
    return {"version": await ctx.save_artifact("statement.csv", Part("".join(rows * 40)))}
