"""Each debugging workflow in the manual takes at most three clicks from the turn list, on the demo's data."""

import inspect
import re

import pytest
from playwright.sync_api import expect

from adktrace.cli.demo import tools
from tests.cli.helpers import start_demo

# The customer whose turns use two models, an approval, a grant, state and a task.
USER_ID, SESSION_ID = "customer-101", "refund-101"


@pytest.fixture(scope="module")
def demo_url(tmp_path_factory):
    with start_demo(tmp_path_factory.mktemp("demo")) as process:
        yield process.url


class DebuggerPage:
    """A page object that fails the test on a fourth click."""

    def __init__(self, page, url):
        self.page, self.click_count = page, 0
        page.goto(url)

    def click_element(self, locator):
        self.click_count += 1
        assert self.click_count <= 3
        locator.click()

    def open_section(self, section):
        self.click_element(self.page.get_by_role("navigation", name="Sections").get_by_role("link", name=section))

    def get_turn_links(self, session):
        return self.page.get_by_role("row").filter(has_text=session).locator("a.row-link")

    def get_region(self, name):
        return self.page.get_by_role("region", name=name, exact=True)

    def get_row(self, region, text):
        return self.get_region(region).get_by_role("row").filter(has_text=text)

    @property
    def pane(self):
        return self.page.get_by_role("complementary", name="Selected step")


@pytest.fixture
def debugger(page, demo_url):
    return DebuggerPage(page, demo_url)


def compile_text_pattern(pattern):
    """Compile `pattern`, in which a space matches any amount of whitespace."""
    return re.compile(pattern.replace(" ", r"\s*"))


def test_turn_page_shows_cost_by_model(debugger):
    debugger.click_element(debugger.get_turn_links(SESSION_ID).last)
    expect(debugger.get_region("Cost")).to_contain_text("$0.0141 9,450 → 405 tokens")
    expect(debugger.get_row("Cost", "claude-sonnet-4-5")).to_have_text(compile_text_pattern(r"3 calls \$0.0124"))
    expect(debugger.get_row("Cost", "gemini-2.5-flash")).to_have_text(compile_text_pattern(r"1 call \$0.0016"))


@pytest.mark.parametrize("link_name", [SESSION_ID, USER_ID])
def test_session_and_user_pages_show_cost_by_model(debugger, link_name):
    debugger.click_element(debugger.page.get_by_role("link", name=link_name).first)
    expect(debugger.page.get_by_role("heading", level=1)).to_contain_text(link_name)
    expect(debugger.get_region("Cost")).to_contain_text("$0.0205 14,580 → 457 tokens")
    expect(debugger.get_row("Cost", "claude-sonnet-4-5")).to_have_text(compile_text_pattern(r"5 calls \$0.0189"))


@pytest.mark.parametrize(
    ("session", "category", "scripted_seconds"),
    [("advice-104", "Model", 2.6), ("invoices-102", "Tools", 1.5), ("address-105", "Permission wait", 2)],
)
def test_time_split_shows_cause_of_slow_turn(debugger, session, category, scripted_seconds):
    debugger.click_element(debugger.get_turn_links(session))
    expect(debugger.get_region("Time")).to_be_visible()
    matches = re.findall(
        r"(Model|Tools|Permission wait|Other)\s+<?([\d.]+) (m?s)", debugger.get_region("Time").inner_text()
    )
    seconds = {kind: float(value) / (1000 if unit == "ms" else 1) for kind, value, unit in matches}
    assert len(seconds) == 4
    # Load can only lengthen the scripted delay, and a category with no steps is always zero.
    assert seconds[category] > scripted_seconds - 0.1
    assert (seconds["Permission wait"] > 0) == (category == "Permission wait")
    assert (seconds["Tools"] > 0) == (category != "Model")


def test_tools_page_shows_failing_tool_error_and_first_failure(debugger):
    debugger.open_section("Tools")
    first_region = debugger.page.get_by_role("region").first
    expect(first_region).to_have_accessible_name("Failures of track_parcel")
    expect(first_region).to_contain_text("3 of 4 calls failed")
    expect(first_region.locator("tbody tr")).to_have_text(
        [compile_text_pattern(r"ConnectionError 503 \d \W The carrier's tracking service answered 503")]
    )
    since = first_region.locator("header time").get_attribute("datetime")
    debugger.click_element(first_region.locator("[data-label=First] a"))
    expect(debugger.pane).to_contain_text("in track_parcel")
    expect(debugger.pane).to_contain_text(since[11:23])


def test_permissions_page_shows_approver_and_reason(debugger):
    debugger.open_section("Permissions")
    expect(debugger.get_row("Decisions", "Refund $64 for order A-1001")).to_have_text(
        compile_text_pattern("allowed issue_refund[^$]+.* support-lead")
    )
    expect(debugger.get_row("Decisions", "Refund $6 for")).to_contain_text("an earlier grant")
    expect(debugger.get_row("Decisions", "Read the order").first).to_contain_text(
        "allow GET https://orders.shop.example/orders/*"
    )
    debugger.click_element(debugger.get_row("Decisions", "Refund $64").get_by_role("link"))
    expect(debugger.pane.get_by_role("region", name="Summary")).to_contain_text(
        compile_text_pattern("Decided by support-lead Reason Refund .64")
    )


def test_artifact_history_links_read_version_to_its_writer(debugger):
    expect(debugger.get_turn_links("repair-103")).to_have_count(3)
    second_writer = debugger.get_turn_links("repair-103").nth(1).inner_text()
    debugger.click_element(debugger.get_turn_links("repair-103").first)
    expect(debugger.get_row("Artifacts", "case-notes.md")).to_have_text(
        compile_text_pattern("Read case-notes.md version 1")
    )
    debugger.click_element(debugger.get_row("Artifacts", "case-notes.md").get_by_role("link", name="History"))
    version = debugger.page.locator("tr:has(:target)")
    expect(version).to_contain_text("Version 1")
    expect(version.locator("[data-label='Written by'] a")).to_have_text(second_writer)
    debugger.click_element(version.locator("[data-label='Written by'] a"))
    expect(debugger.pane).to_contain_text("case-notes.md, version 1")
    expect(debugger.pane.get_by_role("heading", level=2)).to_have_text("save_artifact")


@pytest.mark.parametrize("start_from", ["turn", "session"])
def test_state_changes_link_to_the_writing_step(debugger, start_from):
    debugger.click_element(
        (
            debugger.get_turn_links(SESSION_ID)
            if start_from == "turn"
            else debugger.page.get_by_role("link", name=SESSION_ID)
        ).first
    )
    debugger.click_element(debugger.get_row("State changes", "refunded").get_by_role("link").first)
    expect(debugger.pane.get_by_role("heading", level=2)).to_have_text("execute_tool issue_refund")
    expect(debugger.pane.locator("del")).to_have_text("64")
    expect(debugger.pane.locator("ins")).to_have_text("70")


def test_permissions_page_shows_rising_denials_by_tool(debugger):
    debugger.open_section("Permissions")
    expect(debugger.get_row("Denials", "rising")).to_have_text([compile_text_pattern("issue_refund rising 0 5")])


def test_live_page_shows_source_line_of_hanging_step(debugger):
    lines, first = inspect.getsourcelines(tools.check_stock)
    line = first + next(index for index, text in enumerate(lines) if "await" in text)
    debugger.open_section("Live")
    expect(debugger.get_row("Open steps", "check_stock")).to_contain_text(f"tools.py:{line} in check_stock")
    debugger.click_element(debugger.page.get_by_role("link", name="check_stock"))
    expect(debugger.get_region("Time")).to_contain_text("0 tool calls · 1 more in progress")
    expect(debugger.pane).to_contain_text(f"tools.py:{line} in check_stock")


def test_turn_page_nests_task_under_launcher_and_shows_messages(debugger):
    debugger.click_element(debugger.get_turn_links(SESSION_ID).last)
    launcher, task = (debugger.page.get_by_role("treeitem", name=name) for name in ("issue_refund", "send_receipt"))
    assert int(task.get_attribute("aria-level")) == int(launcher.get_attribute("aria-level")) + 1
    debugger.click_element(debugger.page.get_by_role("treeitem", name="gemini-2.5-flash"))
    expect(debugger.pane.locator(".message-role")).to_have_text(["system", "user", "assistant"])
    expect(debugger.pane.locator(".message").last).to_contain_text("Yes, damaged goods are refunded in full.")


def test_breakdown_shows_most_expensive_tenant(debugger):
    debugger.open_section("Breakdown")
    expect(debugger.get_region("Chart")).to_contain_text(compile_text_pattern(r"Cost by tenant acme \$0.3669"))
    debugger.click_element(debugger.get_region("Groups").locator("a.row-link").first)
    expect(debugger.get_region("Volume")).to_contain_text("30 turns")
    expect(debugger.get_region("Cost")).to_contain_text("$0.3669")


def test_compare_shows_that_the_release_is_worse(debugger):
    debugger.open_section("Compare")
    expect(debugger.get_region("Measures")).to_contain_text(compile_text_pattern("1.4.0 → 1.5.0 34 and 46 turns"))
    for measure in ("Cost per turn", "Model calls per turn", "Cache hit rate", "thumbs"):
        expect(debugger.get_row("Measures", measure).locator(".badge")).to_have_text("worse")


def test_finding_filter_lists_looping_turns(debugger):
    # A selection takes two clicks.
    debugger.page.get_by_label("Finding").select_option("tool_loop")
    debugger.click_count += 2
    debugger.click_element(debugger.page.get_by_role("button", name="Apply"))
    expect(debugger.get_region("Turns").locator("tbody tr")).to_have_text([re.compile(r"tool loop[^$]+voucher-141")])


def test_finding_badge_shows_cause_of_cache_miss_without_scrolling(debugger):
    debugger.page.set_viewport_size({"width": 1280, "height": 500})
    debugger.click_element(debugger.page.get_by_role("link", name="cache miss").first)
    expect(debugger.get_region("Findings")).to_contain_text(re.compile(r"The prompt hash changed from \w+ to \w+"))
    debugger.page.wait_for_load_state()
    assert debugger.page.evaluate("scrollY") == 0
    debugger.click_element(debugger.page.get_by_role("link", name="Show the step"))
    expect(debugger.page.get_by_role("treeitem", selected=True)).to_be_in_viewport()
    expect(debugger.pane).to_contain_text("Check each help article against the policy.")


def test_score_badge_lists_disliked_turns(debugger):
    debugger.click_element(debugger.page.get_by_role("link", name="thumbs 0").first)
    expect(debugger.get_region("Turns").get_by_role("link", name="thumbs")).to_have_text(["thumbs 0"] * 17)
    debugger.click_element(debugger.get_turn_links("voucher-141"))
    expect(debugger.get_region("Scores")).to_contain_text("It never answered my question.")


def test_search_lists_turns_that_mention_an_error(debugger):
    debugger.click_element(debugger.page.get_by_label("Search", exact=True))
    debugger.page.keyboard.type("tracking service answered 503")
    debugger.click_element(debugger.page.get_by_role("button", name="Apply"))
    expect(debugger.get_region("Turns").locator("tbody tr")).to_have_text([re.compile("delivery-10[245]")] * 3)


def test_session_page_shows_findings_and_scores(debugger):
    debugger.click_element(debugger.page.get_by_role("link", name="voucher-141"))
    expect(debugger.page.get_by_role("heading", level=1)).to_contain_text("voucher-141")
    expect(debugger.get_region("Turns").locator(".badge")).to_have_text(["ok", "tool loop", "thumbs 0"])


@pytest.mark.parametrize("width", [360, 800, 1280])
def test_no_section_is_wider_than_the_viewport(page, demo_url, width):
    page.set_viewport_size({"width": width, "height": 800})
    for path in ("", "tools", "permissions", "artifacts", "live", "breakdown", "compare"):
        page.goto(f"{demo_url}/{path}")
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path
