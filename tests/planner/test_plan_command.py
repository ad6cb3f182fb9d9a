import json
import textwrap

import pytest

import onbudget
from onbudget.planner import plan
from tests.planner.command import flat, run
from tests.planner.scenarios import EXAMPLES

SEARCH = EXAMPLES / "search.toml"


def test_json_has_the_figures_of_the_ladder_given(capsys):
    status, output = run(capsys, "plan", SEARCH, "--timeouts", "50ms, 0.8s", "--json")
    result = json.loads(output)
    assert (status, result["feasible"], result["missed"]) == (1, False, ["success"])
    assert (result["timeouts_ms"], result["hedge"]) == ([50, 800], False)
    assert (result["success"], result["attempts_per_call"]) == (0.98256, 1.218)
    assert result["percentiles_ms"] == {"50": 40, "80": 90, "95": 750, "99": 850}


def test_the_answer_explains_itself(capsys):
    status, output = run(capsys, "plan", SEARCH)
    assert status == 0
    for words in (
        "meets the SLO, at 1.218 attempts per call",
        "Long enough for cached. Cuts scan",
        "One timeout",
        "Shortest",
        "Hedged",
        "When every attempt times out, a call makes 2 attempts",
    ):
        assert words in flat(output)
    assert "retry_quota" not in output


@pytest.mark.parametrize(
    ("slo", "reason"),
    [
        ("success=99%,p90=300ms", "p90=300ms cannot be met: 15% of calls (scan) get no answer"),
        ("success=99%,budget=720ms", "budget=720ms cannot be met: the attempts that success=99%"),
        ("success=99%,p99=720ms", "p99=720ms cannot be met"),
    ],
)
def test_it_says_what_cannot_be_met_and_why(capsys, slo, reason):
    status, output = run(capsys, "plan", SEARCH, "--slo", slo)
    assert status == 1
    assert reason in flat(output) and "The nearest SLO" in output


def test_it_says_when_only_a_hedge_meets_the_slo(capsys):
    status, output = run(capsys, "plan", SEARCH, "--slo", "success=99.9%,p80=200ms,p97=742ms")
    assert status == 1 and "add --hedge" in flat(output)


def test_it_says_when_no_number_of_attempts_succeeds_enough(capsys):
    deploy = EXAMPLES / "rolling-deploy.toml"
    status, output = run(capsys, "plan", deploy, "--slo", "success=99.9999%")
    assert status == 1 and "succeed for 99.99911% of calls" in flat(output)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("search", {}),
        ("search", {"hedge": True}),
        ("search", {"timeouts": [0.0105, 0.02, 3]}),
        ("rolling-deploy", {}),
    ],
)
def test_the_lines_to_paste_give_the_policy_that_was_planned(capsys, tmp_path, name, options):
    flags = ["--hedge"] if "hedge" in options else []
    if "timeouts" in options:
        flags = ["--timeouts", ",".join(f"{rung}s" for rung in options["timeouts"])]
    planned = plan(path := EXAMPLES / f"{name}.toml", **options).policy
    output = run(capsys, "plan", path, *flags)[1]
    python, toml = output.split("In Python:")[1].split(
        "In onbudget.toml, under [dependencies.NAME]:"
    )

    exec(python.strip(), names := {"onbudget": onbudget})
    assert names["policy"] == planned
    file = tmp_path / "onbudget.toml"
    file.write_text(f'[dependencies.a]\nurl = "http://a"\n{textwrap.dedent(toml)}')
    assert onbudget.load(file).dependencies["a"].policy == planned


def test_a_ladder_that_needs_more_than_the_default_quota_sets_it(capsys):
    output = run(capsys, "plan", SEARCH, "--timeouts", "10ms,3s")[1]
    assert "It needs 1.00 retries for each success" in flat(output)
    assert "retry_quota=1.3" in output and "retry_quota = 1.3" in output


def test_a_name_stays_text(capsys, tmp_path):
    (path := tmp_path / "s.toml").write_text(SEARCH.read_text().replace('"scan"', '"[/b]:smile:"'))
    assert "Cuts [/b]:smile:" in flat(run(capsys, "plan", path)[1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--timeouts", "50,1100"], "--timeouts = 50 has no unit"),
        (["--timeouts", "0ms"], "at least 1 ms"),
        (["--timeouts", "50ms", "--hedge"], "hedge needs two or more timeouts"),
        (["--slo", "success=99"], "--slo success = 99 is over 1"),
        (["--slo", "p95"], "has no '='"),
        (["--slo", "p95=1s,p95=2s"], "twice"),
    ],
)
def test_a_bad_flag_exits_2(capsys, flags, message):
    status, output = run(capsys, "plan", SEARCH, *flags)
    assert status == 2 and message in output


def test_an_slo_that_is_met_by_failing_says_so_at_the_top(capsys):
    _, output = run(capsys, "plan", SEARCH, "--slo", "budget=5ms")
    assert "but 100% of calls fail." in flat(output)


def test_lines_to_paste_are_not_wrapped(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    _, output = run(capsys, "plan", SEARCH, "--timeouts", "50ms,800ms")
    assert "    policy = onbudget.Policy(timeouts=[0.05, 0.8], backoff=0)\n" in output
