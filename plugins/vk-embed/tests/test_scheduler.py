"""Batches are full, of few shapes, and fair."""

import random

import numpy as np
from vk_embed.scheduler import Job, Scheduler


def scheduled(lengths_of_jobs, parallel=8, context=1000):
    scheduler = Scheduler(parallel, context)
    scheduler.jobs += (jobs := [Job([np.ones(length) for length in lengths], 1) for lengths in lengths_of_jobs])
    return jobs, iter(scheduler.next_batch, None)


def test_each_sequence_is_in_one_batch_that_fits_it():
    rng = random.Random(0)
    jobs, batches = scheduled([[rng.randint(1, 1000) for _ in range(rng.randint(1, 60))] for _ in range(50)], 100)
    batches = list(batches)
    places = [(jobs.index(job), index) for batch in batches for job, index in batch.places]
    assert sorted(places) == [(at, index) for at, job in enumerate(jobs) for index in range(len(job.sequences))]
    for batch in batches:
        lengths = [job.length_of(index) for job, index in batch.places]
        assert max(lengths) <= batch.length <= min(max(64, 2 * min(lengths)), 1000)
        assert len(lengths) <= batch.rows <= min(1.5 * len(lengths), 100, 16384 // batch.length)
    assert len({batch.length for batch in batches}) <= 13


def test_requests_share_a_batch():
    _, batches = scheduled([[9], [3, 16], [12], [5]])
    assert [(len(batch.places), batch.rows, batch.length) for batch in batches] == [(5, 6, 16)]


def test_a_large_request_holds_nobody_up_and_can_be_cancelled():
    (large, small), batches = scheduled([[500] * 100, [5]])
    assert [next(batches).places[0][0] for _ in range(3)] == [large, small, large]
    large.future.cancel()
    assert not list(batches)
