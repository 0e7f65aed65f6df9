"""Rules with surrounding whitespace, quotes or a BOM, and rules in unsupported syntax."""

import pytest

from adktrace import FileAccess, Permissions, ToolAccess, WebAccess
from tests.permissions.helpers import get_matching_effects


@pytest.mark.parametrize("template", ["\ufeff{}\r\n", '"{}"', " '{}' ", "\xa0{}\t"])
@pytest.mark.parametrize(
    ("access_type", "rule", "requested"),
    [
        (FileAccess, "/srv/data/**", "/srv/data/a"),
        (FileAccess, "/srv/Smith, John/*.txt", "/srv/Smith, John/a.txt"),
        (WebAccess, "https://example.com/api/", "https://example.com/api/a"),
        (ToolAccess, "github_*", "github_push"),
    ],
)
async def test_surrounding_whitespace_quotes_and_bom_are_ignored(template, access_type, rule, requested):
    assert await get_matching_effects(access_type(template.format(rule)), access_type(requested)) == "both"


@pytest.mark.parametrize(
    ("rule", "expected_message"),
    [
        (FileAccess("*.pem, *.key"), "one rule for each"),
        (FileAccess(".env;.npmrc"), "one rule for each"),
        (FileAccess("/etc,/var"), "one rule for each"),
        (FileAccess(".env\nsecrets"), "one rule for each"),
        (WebAccess("https://a.example/x, https://b.example/"), "one rule for each"),
        (FileAccess("secrets\\*"), "Write /"),
        (FileAccess("!public/"), "negated"),
        (FileAccess("^/etc/.*$"), "Write a glob"),
        (FileAccess(r".*\.pem"), "Write a glob"),
        (WebAccess("https://example.com/admin/.+"), "Write a glob"),
        (ToolAccess("^delete"), "Write a glob"),
        (ToolAccess("delete_.*"), "such as github_"),
        (ToolAccess(".*delete.*"), "such as github_"),
        (ToolAccess("delete;drop"), "such as github_"),
    ],
)
def test_unsupported_pattern_syntax_raises_value_error(rule, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        Permissions(deny=[rule])
