import pytest
from hypothesis import given
from hypothesis import strategies as st

from adktrace.redaction.allowlist import DROP, AttributeAllowlist
from adktrace.redaction.credentials import MASK
from adktrace.redaction.sql import remove_sql_literals
from adktrace.redaction.third_party_spans import scrub_name

PROSE = "my results came back positive"
CREDENTIAL = "sk-proj-" + "a1B2" * 10

CONTENT_KEYS = """gen_ai.prompt gen_ai.prompt.0.content gen_ai.system_instructions gen_ai.retrieval.query.text
gen_ai.tool.call.arguments.name gen_ai.tool.description llm.input_messages.0.message.name llm.invocation_parameters
input.value ai.response.text ai.toolCall.args langfuse.observation.input mlflow.spanInputs gcp.vertex.agent.data
gcp.vertex.agent.llm_response http.request.body.content db.query.parameter.0 mastra.agent_run.output system_prompt
userPrompt shell.command url.query url.fragment acme.tool.args.name acme.input.city search_term file_path user.email
customer.last_name logfire.msg adktrace.state.changes adktrace.task.title adktrace.prompt adktrace.label_text
tool.response.city shell.argv"""
METADATA_KEYS = """gen_ai.request.model gen_ai.response.finish_reasons gen_ai.agent.name gen_ai.tool.call.id session.id
user.id enduser.id agent_name ai.telemetry.metadata.userId mastra.metadata.resourceId mlflow.llm.model http.route
exception.type traceloop.association.properties.session_id user_agent.original adktrace.turn.id adktrace.label.prompt"""
UNKNOWN_KEYS = """order.number customer.name prompt_id acme.message.type gen_ai.a_field_from_next_year metadata
langsmith.metadata.patient_name http.request.header.referer adktrace.undeclared"""

scrub_attribute = AttributeAllowlist().scrub_attribute


@pytest.mark.parametrize("key", CONTENT_KEYS.split())
def test_content_key_is_dropped_unless_a_flag_keeps_it(key):
    for value in (PROSE, "yes", ["yes"], [0.1, 0.2], {"text": "yes"}):
        assert scrub_attribute(key, value) is DROP
        assert AttributeAllowlist(keep_attributes=["other.*"]).scrub_attribute(key, value) is DROP
        assert AttributeAllowlist(keep_attributes=[f"{key[:3]}*"]).scrub_attribute(key, value) is value
        assert AttributeAllowlist(keep_content=True).scrub_attribute(key, value) is value


@pytest.mark.parametrize("key", METADATA_KEYS.split())
def test_conventional_metadata_is_retained(key):
    for value in ("Zoë Example <zoe@example.test>", "/orders/{id}", ["tool calls"], 7):
        assert scrub_attribute(key, value) is value


@pytest.mark.parametrize("key", UNKNOWN_KEYS.split())
def test_unknown_key_retains_only_numbers_and_identifiers(key):
    for value in ("A-1007", "eu-west/2", '"A-1007"', "x" * 128, "", ["a", "b"], 7, 0.5, True, None):
        assert scrub_attribute(key, value) is value
    for value in (PROSE, "x" * 129, "Zoë", "a\n", "ada@x.test", "https://x.test/a", "/etc/a", ["a", PROSE], {"a": 1}):
        assert scrub_attribute(key, value) is DROP


def test_number_is_retained_unless_a_convention_defines_it_as_content():
    assert [scrub_attribute(key, 42) for key in ("prompt.length", "message_count", "acme.result")] == [42] * 3
    assert [scrub_attribute(key, 42) for key in ("output.value", "db.query.parameter.0")] == [DROP] * 2


def test_usage_is_retained_as_a_string_of_numbers():
    for key in ("mlflow.chat.tokenUsage", "gen_ai.usage.input_tokens", "acme.usage.tier"):
        for value in ("12", '{"input_tokens": 12, "details": {"audio": null}}'):
            assert scrub_attribute(key, value) is value
        assert scrub_attribute(key, f'{{"note": "{PROSE}"}}') is DROP
    assert scrub_attribute("acme.usage.tier", "flex") == "flex"
    assert scrub_attribute("acme.usage.prompt", "yes") is DROP


def test_content_event_retains_only_metadata():
    assert scrub_attribute("city", "Oslo", is_in_content_event=True) is DROP
    assert scrub_attribute("finish_reason", "stop", is_in_content_event=True) == "stop"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://x.test/find?q=biopsy#top", "https://x.test/find"),
        ("/find#biopsy", "/find"),
        ("https://ada:a?b@x.test/find", f"https://{MASK}@x.test/find"),
        ("data:text/plain,biopsy", DROP),
    ],
)
def test_url_is_cut_before_its_query(url, expected):
    assert scrub_attribute("url.full", url) == expected


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        (
            "SELECT a1 FROM t2 WHERE b = 'it''s' AND c > 1.5e-3 AND d = $1",
            "SELECT a1 FROM t2 WHERE b = ? AND c > ? AND d = $1",
        ),
        ("insert into t values ('a', 0xFF, %s, :name) -- biopsy", "insert into t values (?, ?, %s, :name)"),
        ('UPDATE "t" SET "a" = 1, "b" = "t"."c" WHERE d = "Ada"', 'UPDATE "t" SET "a" = ?, "b" = "t"."c" WHERE d = ?'),
        ('INSERT INTO "t" ("a") VALUES ("Ada", "x y")', 'INSERT INTO "t" ("a") VALUES (?, ?)'),
        ("/* biopsy */ SELECT $x$ it's $$ $x$, $$a$$", "SELECT ?, ?"),
        (r"SELECT 'it\'s private', 'b'", "SELECT ?"),
        (r"SELECT 'a''b\'s private', 'b'", "SELECT ?"),
        ("SELECT a FROM t WHERE b = 'truncat", "SELECT a FROM t WHERE b = ?"),
        ("SET ? ?", "SET ? ?"),
        ("SET note biopsy", DROP),
        ('{"find": "notes", "filter": {"text": "biopsy"}}', DROP),
    ],
)
def test_sql_literals_are_replaced(statement, expected):
    assert scrub_attribute("db.query.text", statement) == expected


@pytest.mark.parametrize("fragment", ["'", "''a", '"', "$a", "$a$ $b", "/*", "/**/", "\\", "1", " "])
def test_repetitive_sql_does_not_backtrack(fragment):
    assert remove_sql_literals("SELECT " + fragment * 100_000).startswith("SELECT")
    assert scrub_attribute("db.statement", fragment * 100_000 + "x") is DROP


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("GET /find?q=biopsy", "GET /find"),
        ("SELECT a FROM t WHERE b = 'biopsy'", "SELECT a FROM t WHERE b = ?"),
        ("DELETE /orders/42", "DELETE /orders/42"),
        ("agent_run [planner] #2", "agent_run [planner] #2"),
    ],
)
def test_span_name_loses_queries_and_literals(name, expected):
    assert scrub_name(name, keep_content=False) == expected
    assert scrub_name(name, keep_content=True) == name


@pytest.mark.parametrize("keep_content", [False, True])
def test_credentials_and_bytes_are_always_removed(keep_content):
    scrub = AttributeAllowlist(keep_content).scrub_attribute
    assert scrub("http.request.header.authorization", ["Token abc"]) == [MASK]
    assert scrub("order.number", CREDENTIAL) == MASK
    for key in ("url.full", "exception.message", "exception.stacktrace", "gen_ai.agent.name"):
        assert scrub(key, f"refused {CREDENTIAL}") == f"refused {MASK}"
    assert scrub("app.files", [{"data": b"\x89PNG"}]) is DROP


def test_kept_attributes_are_masked():
    scrub = AttributeAllowlist(keep_attributes=["url.query", "app.*"]).scrub_attribute
    assert scrub("url.query", "key=abc") == f"key={MASK}"
    assert scrub("app.settings", {"password": "abc", "n": 1}) == {"password": MASK, "n": 1}


@given(
    st.sampled_from(["order.number", "api_key", "user.id", "url.full", "db.statement", "exception.message"]),
    st.lists(st.sampled_from([CREDENTIAL, "SELECT ", "'", "a", "1", "?", "/", "-", " ", "token:", "="])).map("".join),
)
def test_retained_value_is_retained_again(key, value):
    if (scrubbed := scrub_attribute(key, value)) is not DROP:
        assert scrub_attribute(key, scrubbed) is not DROP


@pytest.mark.parametrize("key", ["gen_ai.request.system", "ai.prompt.system", "crewai.task.name", "agent.role"])
def test_sentence_is_dropped_under_a_key_that_resembles_metadata(key):
    assert scrub_attribute(key, "Tell the patient in room 4 that the results came back positive") is DROP
