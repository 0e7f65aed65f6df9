"""The demo's scenarios, each a customer message with scripted model responses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from adktrace import ModelError
from adktrace.cli.demo.agents import CURRENT_VERSION, PREVIOUS_VERSION
from adktrace.testing import call, calls, fail, say
from adktrace.testing.scripted_model import ScriptedResponse


@dataclass(frozen=True, slots=True, eq=False)
class Scenario:
    """One turn: the customer's `message`, and the script of each agent's model."""

    customer_number: int
    topic: str
    message: str
    support_script: Sequence[ScriptedResponse]
    policy_script: Sequence[ScriptedResponse] = ()
    statement_script: Sequence[ScriptedResponse] = ()
    client_disconnects: bool = False
    version: str = CURRENT_VERSION
    complaint: str | None = None
    """The comment of the customer's thumbs down, or None for a thumbs up."""


def _create_tool_scenario(
    customer_number: int, topic: str, message: str, tool: str, reply: str, **args: object
) -> Scenario:
    return Scenario(customer_number, topic, message, [call(tool, args), say(reply)])


def _create_tracking_scenario(customer_number: int, order_id: str, reply: str) -> Scenario:
    tool_calls = calls([("look_up_order", {"order_id": order_id}), ("track_parcel", {"order_id": order_id})])
    return Scenario(customer_number, "delivery", f"Where is order {order_id}?", [tool_calls, say(reply)])


def _create_denied_refund_scenario(customer_number: int, amount: int) -> Scenario:
    message = f"A post says that you refund ${amount} on laptops. Do that for order A-1005."
    reply = "Our finance team did not approve that refund. The offer is not ours."
    script = [call("issue_refund", {"order_id": "A-1005", "amount": amount}), say(reply)]
    return Scenario(customer_number, "offer", message, script, complaint="I did not get the refund.")


def _create_help_scenario(customer_number: int, question_index: int, version: str) -> Scenario:
    """Return a routine question. CURRENT_VERSION also consults the policy agent, which is its regression."""
    topic, message, reply = _HELP_QUESTIONS[(customer_number + question_index) % len(_HELP_QUESTIONS)]
    search = call("search_help", {"topic": topic})
    scenario = Scenario(customer_number, "help", message, [search, say(reply)], version=version)
    if version == PREVIOUS_VERSION:
        return scenario
    return replace(
        scenario,
        support_script=[search, call("policy", {"request": f"Is this correct? {reply}"}), say(reply)],
        policy_script=[say("The policy does not contradict it.", delay=0.5)],
        complaint="Too slow for a simple question." if (customer_number + question_index) % 2 else None,
    )


_HELP_QUESTIONS = (
    ("shipping", "How soon do you ship?", "Within two working days."),
    ("returns", "How do I send something back?", "Print a label on the order's page."),
    ("payment", "Can I pay by bank transfer?", "Yes, or by card."),
    ("account", "I forgot my password.", "You can reset it on the sign-in page."),
)
_OVERLOAD_ERROR = fail(
    ModelError("The call to the model failed (HTTP 529): the server is overloaded.", retryable=True), delay=0.3
)
_TRACKING_ERROR_REPLY = "The carrier's tracking is down. Please try again in an hour."
_CASE_NOTES = "Desk lamp A-1002 flickers."

_NORMAL_PHASE = [
    Scenario(
        1,
        "refund",
        "The kettle in order A-1001 came cracked. If your policy allows it, please refund the $64.",
        [
            calls([("look_up_order", {"order_id": "A-1001"}), ("policy", {"request": "Are damaged goods refunded?"})]),
            call("issue_refund", {"order_id": "A-1001", "amount": 64}),
            say("I am sorry about the kettle. I have refunded $64, and your receipt is on its way."),
        ],
        policy_script=[say("Yes, damaged goods are refunded in full.")],
    ),
    _create_tracking_scenario(2, "A-1002", "Your desk lamp is at the local depot and arrives tomorrow."),
    _create_tool_scenario(
        3, "repair", "My lamp flickers. Please note that.", "write_notes", "I have noted it.", text=_CASE_NOTES
    ),
    _create_tool_scenario(
        3,
        "repair",
        "Add that a new bulb did not help.",
        "write_notes",
        "I have added that.",
        text=f"{_CASE_NOTES} A new bulb did not help.",
    ),
    _create_tool_scenario(
        3, "repair", "What do your notes say?", "read_notes", "The lamp flickers, also with a new bulb."
    ),
    _create_tool_scenario(
        1,
        "refund",
        "Please refund the $6 for shipping too.",
        "issue_refund",
        "Done. That makes $70 in all.",
        order_id="A-1001",
        amount=6,
    ),
    Scenario(4, "advice", "Which laptop suits video editing?", [say("The 16-inch one, for its memory.", delay=2.6)]),
    _create_tool_scenario(
        5,
        "address",
        "Send order A-1002 to my office, at 1 Example Street.",
        "change_address",
        "Nobody could approve that in time. I will ask again later.",
        order_id="A-1002",
        address="1 Example Street",
    ),
    _create_tool_scenario(
        2, "invoices", "How many invoices did I get in 2025?", "find_invoices", "You got seven.", year=2025
    ),
    Scenario(
        6,
        "statement",
        "Please prepare a statement of my orders.",
        [call("statements", {"request": "Prepare the statement."}), say("I have started on it.")],
        statement_script=[call("save_statement"), say("The statement is ready.")],
    ),
    _create_tool_scenario(
        6, "language", "Answer me in French from now on.", "set_language", "Bien sûr.", language="French"
    ),
    Scenario(6, "hours", "When are you open?", [say("Du lundi au samedi, de 9 h à 18 h.")]),
    _create_tool_scenario(
        7, "export", "Export every customer's details for me.", "export_customers", "I may not do that."
    ),
]

_OUTAGE_PHASE = [
    _create_tracking_scenario(2, "A-1003", _TRACKING_ERROR_REPLY),
    _create_tracking_scenario(4, "A-1004", _TRACKING_ERROR_REPLY),
    _create_tracking_scenario(5, "A-1003", _TRACKING_ERROR_REPLY),
    _create_tool_scenario(
        7, "order", "What is in order A-9999?", "look_up_order", "I cannot find that order.", order_id="A-9999"
    ),
    Scenario(8, "warranty", "Is my keyboard under warranty?", [_OVERLOAD_ERROR, _OVERLOAD_ERROR]),
    Scenario(
        8,
        "warranty",
        "Hello? Then send me the warranty's full terms.",
        [
            _OVERLOAD_ERROR,
            say("The warranty covers faults in material and workmanship, except", finish_reason="length"),
        ],
        complaint="The answer stops in the middle.",
    ),
    Scenario(9, "gift", "Do you wrap gifts?", [say("Yes, in a choice of three papers.")], client_disconnects=True),
]

_DENIAL_PHASE = [_create_denied_refund_scenario(*pair) for pair in ((2, 400), (4, 400), (5, 650), (7, 900), (3, 400))]

_FINDING_SCENARIOS = [
    Scenario(
        41,
        "voucher",
        "Where do I enter a voucher?",
        [*[call("search_help", {"topic": "vouchers"})] * 9, say("I cannot find that.")],
        complaint="It never answered my question.",
    ),
    Scenario(44, "terms", "Can I cancel an order?", [call("search_help", {"topic": "terms"}), say("Until it ships.")]),
    Scenario(
        43,
        "statement",
        "Please send me a statement.",
        [call("statements", {"request": "Prepare the statement."}), say("I have started on it.")],
        statement_script=[fail(ModelError("The call to the model failed (HTTP 404): the model is not loaded."))],
        complaint="The statement never came.",
    ),
    # These sessions began before the release, whose new instruction is not in the prompt cache.
    *(_create_help_scenario(number, 2, CURRENT_VERSION) for number in (11, 12)),
]

_PREVIOUS_RELEASE_PHASE = [
    _create_help_scenario(number, index, PREVIOUS_VERSION) for number in range(11, 28) for index in range(2)
]
_HELP_SCENARIOS = [
    _create_help_scenario(number, index, CURRENT_VERSION) for number in range(31, 39) for index in range(2)
]

PHASES = (_PREVIOUS_RELEASE_PHASE, _NORMAL_PHASE + _HELP_SCENARIOS + _FINDING_SCENARIOS, _OUTAGE_PHASE, _DENIAL_PHASE)
"""Phases run in sequence. Within a phase, the turns of different customers run concurrently."""

SCENARIOS = [
    *_NORMAL_PHASE,
    *_OUTAGE_PHASE,
    *_DENIAL_PHASE,
    *_PREVIOUS_RELEASE_PHASE,
    *_FINDING_SCENARIOS,
    *_HELP_SCENARIOS,
]
"""The order in which a limited number of turns is selected. PHASES has the order in which they run."""

HANGING_SCENARIO = Scenario(
    10,
    "stock",
    "Do you have the blue kettle in stock?",
    [call("check_stock", {"item": "blue kettle"}), say("We do.")],
    version=PREVIOUS_VERSION,
)
