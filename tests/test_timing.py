import pytest

from prunus import PrunusError, timing


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def taking(*durations):
        remaining = iter(durations)

        def call():
            now[0] += next(remaining)

        return call

    return taking


def test_warm_up_is_left_out_and_ratios_pair_the_calls_of_one_round(clock):
    calls = {"slow": clock(99, 2, 8, 4), "fast": clock(99, 1, 4, 50)}
    result = timing.compare(calls, rounds=3, warmup=1)
    assert result["slow"] == timing.Timing(median=4, spread=3, ratio=1)
    assert result["fast"].ratio == 0.5


def test_rounds_continue_until_the_time_is_spent(clock):
    result = timing.compare({"only": clock(1, 1, 3, 3, 3)}, rounds=2, seconds=10, warmup=0)
    assert result["only"].median == 3


def test_nothing_to_time_is_refused():
    with pytest.raises(PrunusError, match="at least one callable"):
        timing.compare({})
