import json

import pytest

from tests.planner.command import flat, run

LADDER = 'timeouts = ["300ms", "300ms"]\nbackoff = "100ms"'
STALL = '\nstall_timeout = "1m"'
REPORTS = '[routes."POST /reports"]\nbudget = "8s"'


@pytest.fixture
def check(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(dependency=LADDER, server='budget = "800ms"', *flags):
        text = (
            f'[server]\n{server}\n[dependencies.inventory]\nurl = "http://u:secret@a"\n{dependency}'
        )
        (tmp_path / "onbudget.toml").write_text(text)
        return run(capsys, "check", *flags)

    return check


def test_the_reference_case_passes_and_is_drawn(check):
    status, output = check(server=f'budget = "800ms"\nrate = 200\n{REPORTS}')
    assert status == 0 and "secret" not in output
    assert "A call can take 700 ms, which leaves 100 ms" in flat(output)
    assert "2 attempts: 400 a second" in flat(output)
    assert f"attempt 2 |{' ' * 24}{'#' * 18}{' ' * 6}| 300 ms" in output


def test_what_falls_after_the_budget_is_marked(check):
    status, output = check('timeouts = ["500ms", "500ms"]\nbackoff = "200ms"')
    assert status == 1 and "400 ms over the budget of [server] (800 ms)" in flat(output)
    assert f"attempt 2 |{' ' * 28}####{'x' * 16}| 500 ms" in output


@pytest.mark.parametrize(
    ("dependency", "server", "problems"),
    [
        (LADDER, 'budget = "700ms"', []),
        (LADDER, 'budget = "699ms"', ["fail budget"]),
        (LADDER, 'budget = "300ms"', ["fail budget", "fail rung"]),
        (LADDER + "\nhedge = true", 'budget = "600ms"', []),
        # The backoff doubles: 3 * 200 + 100 + 200.
        ('timeouts = ["200ms", "200ms", "200ms"]', 'budget = "850ms"', ["fail budget"]),
        ('timeouts = ["1s", "1s"]', f'budget = "2s"\n{REPORTS}', ["fail budget"]),
        ('timeouts = ["1s", "1s"]\ntotal = "3s"', f'budget = "2s"\n{REPORTS}', ["warning budget"]),
        (LADDER, '[routes."GET /a"]\nbudget = "500ms"', ["warning budget"]),
        ('timeouts = ["1s", "1s"]\ntotal = "1s"', "", ["fail rung"]),
        ('timeouts = ["900ms", "900ms", "900ms"]\ntotal = "1s"', "", ["warning rung"]),
        ('timeouts = ["10ms", "10ms"]\nbackoff = "4s"\ntotal = "1s"', "", ["fail rung"]),
        ('attempts = 2\nheader_timeout = "400ms"', 'budget = "800ms"', ["fail budget"]),
        (f'attempts = 2\nfirst_chunk_timeout = "400ms"{STALL}', 'budget = "900ms"', []),
        (f'attempts = 2\nfirst_chunk_timeout = "400ms"{STALL}', 'budget = "0.8s"', ["fail budget"]),
        (f'{LADDER}\nfirst_chunk_timeout = "200ms"{STALL}', "", ["warning stream"]),
        ('first_chunk_timeout = "1s"', "", ["warning stream"]),
        ("", "", []),
        ("", 'budget = "800ms"', ["warning budget"]),
        ('total = "none"', "", ["warning budget"]),
        ('timeouts = ["1s", "none"]', 'budget = "none"', ["warning grace"]),
        ("attempts = 1000000000000", "", ["warning budget", "fail rung"]),
        (LADDER, 'budget = "11s"', ["fail grace"]),
        (LADDER, f'shutdown_grace = "5s"\nbudget = "1s"\n{REPORTS}', ["fail grace"]),
        (LADDER + '\nidle_timeout = "75s"', "", ["fail idle"]),
        (LADDER, 'idle_timeout = "5s"', ["fail idle"]),
        (LADDER + "\nretry_quota = inf", "", ["warning load"]),
    ],
)
def test_the_arithmetic(check, dependency, server, problems):
    status, output = check(dependency, server, "--json")
    result = json.loads(output, parse_constant=pytest.fail)
    findings = [finding for section in result["sections"] for finding in section["findings"]]
    assert [f"{f['level']} {f['check']}" for f in findings if f["level"] != "ok"] == problems
    failed = any(entry.startswith("fail") for entry in problems)
    assert (status, result["ok"], check(dependency, server)[0]) == (failed, not failed, failed)


def test_an_empty_file_does_not_pass_in_silence(capsys, tmp_path):
    (path := tmp_path / "empty.toml").touch()
    assert "no calls to check" in run(capsys, "check", path)[1]


def test_the_environment_is_checked_too(check, monkeypatch):
    monkeypatch.setenv("ONBUDGET_BUDGET", "500ms")
    assert check()[0] == 1


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ("budget = 800", "[server] budget = 800 has no unit"),
        ('budjet = "1s"', "Did you mean 'budget'"),
        (
            'idempotency = false\n[routes."POST /a"]\nrequire_key = true',
            "needs [server] idempotency",
        ),
    ],
)
def test_a_file_that_would_not_load_exits_2(check, server, message):
    status, output = check(LADDER, server)
    assert status == 2 and message in output
