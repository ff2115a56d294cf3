"""What waiting costs, and how soon a freed card is taken, over the tests' fake driver."""

import time

import pytest

from tests.devices.conftest import bare, card, fake_libraries, lab, nvidia  # noqa: F401


@pytest.mark.parametrize("occupant", ["a claim", "another program"])
def test_twenty_waiters(occupant, nvidia, lab, benchmark):  # noqa: F811
    nvidia(*[card(busy=(90 if occupant != "a claim" else 0))] * 4)
    holder = lab.holds(4) if occupant == "a claim" else None
    waiters = [lab.waits() for _ in range(20)]
    before = sum(waiter.cpu_seconds() for waiter in waiters)
    time.sleep(seconds := 20)
    share = (sum(waiter.cpu_seconds() for waiter in waiters) - before) / seconds

    def free_all_four():
        holder.kill() if holder else nvidia(*[card()] * 4)
        for waiter in waiters[:4]:
            waiter.says("got")

    benchmark.pedantic(free_all_four)
    print(f"\nheld by {occupant}: twenty waiters use {share:.1%} of a core")
    benchmark.extra_info["share_of_a_core"] = share
