import re
from pathlib import Path

from adktrace.sidecar.storage import sqlite

NEWER_SYNTAX = re.compile(
    r"->>|contentless_delete|\b(jsonb\w*|unixepoch|unhex|octet_length|concat|string_agg)\(|(RIGHT|FULL) JOIN"
)


def test_sql_avoids_syntax_that_sqlite_3_37_lacks():
    directory = Path(sqlite.__file__).parent
    paths = [*directory.glob("*.py"), *directory.glob("*.sql")]
    assert paths
    assert [path.name for path in paths if NEWER_SYNTAX.search(path.read_text())] == []
