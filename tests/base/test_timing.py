import pytest

from prunus import PrunusError
from prunus.base import timing


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def taking(self, *durations):
        remaining = iter(durations)

        def call():
            self.now += next(remaining)

        return call


def test_warm_up_is_left_out_and_ratios_pair_the_calls_of_one_round():
    clock = Clock()
    calls = {"slow": clock.taking(99, 2, 8, 4), "fast": clock.taking(99, 1, 4, 50)}
    result = timing.compare(calls, rounds=3, warmup=1, clock=clock)
    assert result["slow"] == timing.Timing(median=4, spread=3, ratio=1)
    assert result["fast"].ratio == 0.5


def test_rounds_continue_until_the_time_is_spent():
    clock = Clock()
    result = timing.compare(
        {"only": clock.taking(1, 1, 3, 3, 3)}, rounds=2, seconds=10, warmup=0, clock=clock
    )
    assert result["only"].median == 3


def test_nothing_to_time_is_refused():
    with pytest.raises(PrunusError, match="at least one callable"):
        timing.compare({})
