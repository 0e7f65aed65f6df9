import asyncio
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adktrace.core.permissions import FileAccess
from adktrace.runtime.permissions import Permissions
from adktrace.runtime.permissions.globs import Glob
from tests.permissions.helpers import decide_access, get_matching_effects


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home[1]"))
    return tmp_path.resolve()


@pytest.fixture
def sandbox(root):
    directory = root / ".local" / "s[ab]*"
    directory.mkdir(parents=True)
    return directory


@pytest.mark.parametrize(
    ("rule", "path", "expected"),
    [
        ("@/data/a.txt", "@/data/a.txt", "both"),
        ("@/data/a.txt", "@/data/a.txt.bak", "neither"),
        ("@/data/*.txt", "@/data/a.txt", "both"),
        ("@/data/*.txt", "@/data/sub/a.txt", "neither"),
        ("@/data/*", "@/data/.hidden", "both"),
        ("@/data/*", "@/data/line\nbreak", "both"),
        ("@/data/*", "@/data/sub/a.txt", "deny"),
        ("@/data/**", "@/data/sub/deep/a.txt", "both"),
        ("@/data/**", "@/data", "both"),
        ("@/data/**", "@/database/a", "neither"),
        ("@/data/**", "@/data/../other", "neither"),
        ("@/data/**", "@/other/.././/data/a", "both"),
        ("@/data/**", "/@/data/a", "both"),
        ("@/data/**/*.csv", "@/data/a.csv", "both"),
        ("@/data/**/*.csv", "@/data/x/y/a.csv", "both"),
        ("@/data/", "@/data/sub/a", "both"),
        ("@/data", "@/data/", "both"),
        ("@/data", "@/data/sub/a", "deny"),
        (" @/data/**\n", "@/data/a", "both"),
        ("@/data/log-?.[0-9]", "@/data/log-a.1", "both"),
        ("@/data/[^a]", "@/data/a", "neither"),
        ("@/data/[^a]", "@/data/b", "both"),
        ("@/app/[id]/page", "@/app/[id]/page", "both"),
        ("@/data/*.pem", "@/DATA/KEY.PEM", "deny"),
        ("@/caf\u00e9/**", "@/cafe\u0301/a", "deny"),
        ("/", "@/anything", "both"),
        ("~/.ssh/**", "@/home[1]/.ssh/key", "both"),
        ("~/.ssh/**", "@/home1/.ssh/key", "neither"),
        ("@/home[1]/notes", "~/notes", "both"),
        ("report.md", "./report.md", "both"),
        ("report.md", "@/report.md", "neither"),
        ("out/*.md", "out/a.md", "both"),
        ("out/*.md", "@/.local/sa/out/a.md", "neither"),
        ("../shared/**", "@/.local/shared/a", "both"),
        ("./~/**", "~/notes", "neither"),
        ("./", "a/b", "both"),
        ("*.pem", "key.pem", "both"),
        ("*.pem", "sub/key.pem", "deny"),
        ("*.pem", "@/data/key.pem", "deny"),
        ("./*.pem", "@/data/key.pem", "neither"),
        ("**/.env", "@/data/.env", "deny"),
        ("**", "@/data/a", "deny"),
        ("*", ".", "deny"),
        (".*", "notes.txt", "neither"),
    ],
)
async def test_path_pattern_matching(root, sandbox, rule, path, expected):
    rule, path = (text.replace("@", str(root)) for text in (rule, path))
    assert await get_matching_effects(FileAccess(rule, "read"), FileAccess(path, "read"), sandbox) == expected


async def test_mode_matching(sandbox):
    assert await get_matching_effects(FileAccess("a", "read"), FileAccess("a", "write"), sandbox) == "neither"
    assert await get_matching_effects(FileAccess("a", "WRITE"), FileAccess("a", "write"), sandbox) == "both"
    assert await get_matching_effects(FileAccess("a", "*"), FileAccess("a", "delete"), sandbox) == "both"
    assert await get_matching_effects(FileAccess("a"), FileAccess("a", "write"), sandbox) == "deny"
    assert await get_matching_effects(FileAccess("a"), FileAccess("a"), sandbox) == "both"


async def test_path_objects_are_accepted(root):
    assert await get_matching_effects(FileAccess(root / "**", "read"), FileAccess(root / "a", "read")) == "both"


async def test_symlinks_in_rules_and_requests_are_resolved(root):
    (root / "real").mkdir()
    (root / "link").symlink_to(root / "real")
    assert await get_matching_effects(FileAccess(f"{root}/link/**"), FileAccess(f"{root}/real/a")) == "both"
    assert await get_matching_effects(FileAccess(f"{root}/real/**"), FileAccess(f"{root}/link/a")) == "both"


async def test_symlink_out_of_a_directory_matches_its_deny_rule_but_not_its_allow_rule(root):
    (root / "data").mkdir()
    (root / "data" / "out").symlink_to(root / "other")
    assert await get_matching_effects(FileAccess(f"{root}/data/**"), FileAccess(f"{root}/data/out/a")) == "deny"


async def test_symlink_created_later_redirects_deny_rules_but_not_allow_rules(root, sandbox):
    rules = [FileAccess(f"{root}/later/**"), FileAccess("out/**")]
    allow_policy, deny_policy = Permissions(allow=rules), Permissions(deny=rules)
    (root / "later").symlink_to(root / "one")
    (sandbox / "out").symlink_to(root / "two")
    for path in (root / "one" / "a", root / "two" / "a"):
        assert (await decide_access(allow_policy, FileAccess(path), sandbox)).decided_by == "no_prompter"
        assert (await decide_access(deny_policy, FileAccess(path), sandbox)).decided_by == "rule"


async def test_delete_rule_matches_ancestor_directories(sandbox):
    rule = FileAccess("records/2026/**", "delete")
    assert await get_matching_effects(rule, FileAccess("records", "delete"), sandbox) == "deny"
    assert await get_matching_effects(rule, FileAccess("records/2025", "delete"), sandbox) == "neither"


@pytest.mark.parametrize("path", ["a.txt", "x/../a.txt", ".", "", "~$draft.docx", "inner/a", "[a]*"])
async def test_path_inside_the_sandbox_is_allowed(sandbox, path):
    (sandbox / "inner").symlink_to(sandbox / "x")
    assert (await decide_access(Permissions(), FileAccess(path, "write"), sandbox)).decided_by == "sandbox"


@pytest.mark.parametrize("path", ["..", "../s[ab]*2/a", "../sa/a", "~/a", "out/a", "out/../a", "loop/../out/a"])
async def test_path_outside_the_sandbox_is_denied(root, sandbox, path):
    (sandbox / "out").symlink_to(root / "elsewhere")
    (sandbox / "loop").symlink_to(sandbox / "loop")
    assert not (await decide_access(Permissions(), FileAccess(path, "write"), sandbox)).allowed


async def test_sandbox_may_be_nonexistent_and_behind_a_symlink(root):
    (root / "link").symlink_to(root / "real")
    decision = await decide_access(Permissions(), FileAccess(f"{root}/real/new/a"), root / "link" / "new")
    assert decision.decided_by == "sandbox"
    assert not (root / "real").exists()


async def test_deleting_an_external_symlink_into_the_sandbox_is_denied(root, sandbox):
    (root / "link").symlink_to(sandbox / "a")
    assert (await decide_access(Permissions(), FileAccess(root / "link", "read"), sandbox)).allowed
    assert not (await decide_access(Permissions(), FileAccess(root / "link", "delete"), sandbox)).allowed


@pytest.mark.parametrize(
    "access",
    [FileAccess("a\0b"), FileAccess("a\ud800"), FileAccess(None), FileAccess("a", "append"), FileAccess("a/" * 3000)],
)
async def test_malformed_request_is_denied_without_a_prompt(sandbox, access):
    permissions = Permissions(allow=[FileAccess("/", "*")], prompter=lambda request: True)
    decision = await decide_access(permissions, access, sandbox)
    assert (decision.allowed, decision.decided_by) == (False, "malformed")
    assert permissions.describe(access, sandbox)[0] == "file"


async def test_relative_path_without_files_dir_is_denied():
    assert "absolute path" in str((await decide_access(Permissions(), FileAccess("a"))).error)


@pytest.mark.parametrize(
    ("rule", "expected_message"),
    [
        (FileAccess(""), '"./"'),
        (FileAccess("/a\0"), "NUL"),
        (FileAccess("/a", "rw"), "read, write, delete, list"),
        (FileAccess("/a/**.txt"), "a/**/*.txt"),
        (FileAccess("/a/*.{pem,key}"), "one rule for each"),
        (FileAccess("/a/*/../b"), "Specify the directory"),
        (FileAccess("$HOME/.ssh"), "Use ~"),
        (FileAccess("~no-such-user/a"), "absolute path"),
        (FileAccess("https://example.com"), "WebAccess"),
        (FileAccess(["/a", "/b"]), "str or a Path"),
        ("/a/**", "FileAccess(path, mode)"),
    ],
)
def test_malformed_rule_raises_with_the_fix(rule, expected_message):
    with pytest.raises((TypeError, ValueError), match="The deny rule") as exc_info:
        Permissions(deny=[rule])
    assert expected_message in str(exc_info.value)


async def test_pathological_patterns_do_not_backtrack_exponentially(root):
    assert (
        await get_matching_effects(FileAccess(f"{root}/{'*a' * 40}b"), FileAccess(f"{root}/{'a' * 250}")) == "neither"
    )
    assert (
        await get_matching_effects(FileAccess(f"{root}/{'**/a/' * 40}b"), FileAccess(f"{root}/{'a/' * 300}"))
        == "neither"
    )


def match_recursively(patterns, names):
    if not patterns:
        return not names
    if patterns[0] == "**":
        return any(match_recursively(patterns[1:], names[skip:]) for skip in range(len(names) + 1))
    return bool(names) and patterns[0] in ("*", names[0]) and match_recursively(patterns[1:], names[1:])


@given(st.lists(st.sampled_from(["a", "b", "*", "**"]), max_size=6), st.lists(st.sampled_from("ab"), max_size=6))
def test_glob_matches_the_reference_implementation(patterns, names):
    assert Glob(patterns, broad=False).is_match(names) == match_recursively(patterns, names)


def generate_paths(*names):
    return st.lists(st.sampled_from(names), min_size=1, max_size=4).map("/".join)


@given(generate_paths("a", "B", "*", "**", "?"), generate_paths("a", "B", "b", ".", ".."))
def test_deny_rule_matches_a_superset_of_the_same_allow_rule(rule, path):
    assert (
        asyncio.run(get_matching_effects(FileAccess(rule), FileAccess(path), Path("/no/such/sandbox"))) != "allow only"
    )
