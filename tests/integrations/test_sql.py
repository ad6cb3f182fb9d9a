import pytest

from onbudget.integrations.sql import ends_transaction, is_commit

COMMITS = [
    "COMMIT",
    b"  commit;",
    "END",
    "prepare  transaction 'a'",
    "/* traced */ COMMIT",
    "-- it's time\nCOMMIT",
    "ROLLBACK TO a; UPDATE t SET a = 'it''s'; COMMIT",
    r"SELECT E'\''; COMMIT",
]
ROLLBACKS = ["ROLLBACK", "abort", "RELEASE SAVEPOINT a", "SELECT 1; ROLLBACK TO a"]
OTHERS = [
    "SELECT CASE WHEN a THEN 1 END",
    "SELECT '; COMMIT'",
    'SELECT 1 AS "; END"',
    "/* ; COMMIT */ SELECT 1; -- COMMIT",
    "DO $body$ BEGIN PERFORM 1; END $body$",
    "PREPARE a AS SELECT 1",
    "endless",
    "",
    None,
]


@pytest.mark.parametrize("sql", [*COMMITS, *ROLLBACKS, *OTHERS])
def test_statements_that_end_a_transaction_are_recognised(sql):
    assert is_commit(sql) is (sql in COMMITS)
    assert ends_transaction(sql) is (sql not in OTHERS)
