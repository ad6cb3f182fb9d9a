import pytest

from onbudget.integrations.sql import ends_transaction, is_commit, may_write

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


READS = [
    "",
    ";",
    "BEGIN; DELETE FROM t",
    b"select 1",
    "/* a */ (SELECT '; DELETE')",
    "WITH a AS (SELECT 1) TABLE a",
]
WRITES = ["INSERT INTO t", "SET a = 1; CALL b()", "WITH a AS (\nDELETE FROM t) SELECT 1", None]


@pytest.mark.parametrize("sql", [*READS, *WRITES])
def test_statements_that_may_change_data_are_recognised(sql):
    assert may_write(sql) is (sql in WRITES)
