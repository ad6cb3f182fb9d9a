import dataclasses
import math
import multiprocessing
import pickle
import random
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onbudget import ConfigError, Policy, Pool
from onbudget.retries import call


def test_the_defaults():
    policy = Policy()
    assert (policy.max_attempts, policy.call_limit, policy.header_limit) == (3, 5, 3)
    assert policy.backoff == 0.1
    assert dataclasses.astuple(Pool()) == (200, 50, 50, 500, None, 300, 30)


def test_it_is_an_immutable_value():
    policy = Policy(timeouts=[timedelta(milliseconds=300), 0.3])
    assert policy == Policy(timeouts=(0.3, 0.3)) == pickle.loads(pickle.dumps(policy))
    assert len({policy, Policy(timeouts=(0.3, 0.3))}) == 1
    assert dataclasses.replace(policy, timeouts=[1]).max_attempts == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.total = 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"timeouts": [1], "attempts": 2}, "leave attempts out"),
        ({"timeouts": []}, "timeouts is empty"),
        ({"timeouts": 0.3}, "must be a list"),
        ({"timeouts": [0]}, "above zero"),
        ({"timeouts": [math.nan]}, "not a duration"),
        ({"attempts": 0}, "1 or more"),
        ({"attempts": 2.5}, "whole number"),
        ({"total": -1}, "at least zero"),
        ({"total": "5"}, "not a duration"),
        ({"backoff": 2, "max_backoff": 1}, "under backoff"),
        ({"hedge": True}, "two or more timeouts"),
        ({"idempotency_keys": "false"}, "True or False"),
        ({"retry_quota": -1}, "0 or more"),
    ],
)
def test_it_is_checked_when_made(options, cause):
    with pytest.raises(ConfigError, match=cause):
        Policy(**options)


def test_a_default_never_cuts_a_number_that_was_written():
    assert Policy(timeouts=[6, 6]).call_limit > 12.1
    assert Policy(timeouts=[6]).header_limit == Policy(total=30).header_limit == math.inf
    assert Policy(backoff=10).call_limit > 20
    assert Policy(header_timeout=8).call_limit > 8
    assert Policy(timeouts=[6], total=1).call_limit == 1


@given(st.integers(2, 10**6), st.floats(0, 1, exclude_max=True))
def test_backoff_doubles_to_its_cap_and_is_jittered_down_to_half(attempt, draw):
    full = min(0.1 * 2 ** min(attempt - 2, 50), 5)
    assert full / 2 <= Policy().pause_before(attempt, draw) <= full


def _draw(results):
    random.seed(1)  # As an app may, for reasons of its own.
    results.put(call.draw())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_jitter_differs_between_forked_workers():
    fork = multiprocessing.get_context("fork")
    results = fork.SimpleQueue()
    for _ in range(2):
        (worker := fork.Process(target=_draw, args=[results])).start()
        worker.join()
    assert results.get() != results.get()
