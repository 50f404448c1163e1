import torch

from shardwise._comm.pool import Pool


def test_a_buffer_is_reused_only_once_its_lease_is_gone():
    pool = Pool(torch.device("cpu"))
    first, second = pool.take(100), pool.take(100)
    address = first.data.data_ptr()
    assert second.data.data_ptr() != address
    del first
    assert pool.take(90).data.data_ptr() == address
    assert pool.allocations == 2


def test_a_small_request_does_not_tie_up_a_large_buffer():
    pool = Pool(torch.device("cpu"))
    pool.take(1000)
    assert pool.take(10).data.numel() == 10


def test_idle_buffers_are_let_go():
    pool = Pool(torch.device("cpu"))
    pool.take(1000)
    for _ in range(100):
        pool.age()
    pool.take(1000)
    assert pool.allocations == 2
