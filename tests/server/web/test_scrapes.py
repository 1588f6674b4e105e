import asyncio
import time

import pytest

from fedwarden_server.web.scrapes import ScrapeTracker


@pytest.mark.parametrize(
    ("scrape_ages", "expected_to_wait"),
    [((), False), ((30,), True), ((80,), False), ((20, 5), True), ((45, 30), False)],
)
def test_the_exit_waits_only_for_a_scrape_that_is_not_overdue(scrape_ages, expected_to_wait):
    async def check():
        tracker, now = ScrapeTracker(), time.monotonic()
        for age in scrape_ages:
            tracker.record_scrape("192.0.2.1", now - age)
        tracker.record_scrape("192.0.2.2", now)  # another server has seen the final state
        task = asyncio.create_task(tracker.wait_for_scrapes(now))
        await asyncio.sleep(0)
        assert task.done() is not expected_to_wait
        tracker.record_scrape("192.0.2.1", now)
        await task

    asyncio.run(check())
