"""A sharded model beside other threads, and in forked processes."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardwise as sw
from tests.harness.models import Net, language_step, llama
from tests.harness.oracle import assert_same, built, check, is_sharded, plain_step, rank

pytestmark = pytest.mark.ranks(2, transports=("p2p",))


def on_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def look_at(model):
    weight = model.lm_head.weight
    described = weight.device.type, weight.shape, weight.dtype, len(model.state_dict())
    return *described, model.num_parameters(), sum(each.numel() for each in model.parameters())


def test_a_logging_thread_reads_in_mid_forward_and_mid_backward():
    def program(model, rank, step):
        def look(*_):
            assert rank or on_a_thread(lambda: look_at(model)) == expected

        expected, layer = look_at(model), model.model.layers[1].mlp
        with layer.register_forward_hook(look), layer.register_full_backward_hook(look):
            language_step(model, rank, step)

    check(llama, program)


def test_a_logging_thread_that_never_stops():
    model, done = sw.shard(built(llama)), threading.Event()
    optimizer, expected = torch.optim.SGD(model.parameters()), look_at(model)

    def log():
        while not done.wait(0.001):
            assert look_at(model) == expected

    with ThreadPoolExecutor(1) as pool:
        logging = pool.submit(log)
        try:
            for _ in range(10):
                language_step(model, 0, 0)
                optimizer.step()
        finally:
            done.set()
    logging.result()


@pytest.mark.parametrize("when", ["in forward", "before the step", "between steps"])
@pytest.mark.parametrize("use", ["call", "norm"])
def test_a_second_thread_on_one_rank_is_refused_and_training_goes_on(when, use):
    intruders = []

    def intrude(model, at):
        def work():
            with pytest.raises(RuntimeError, match="This thread cannot use"), torch.no_grad():
                model(torch.ones(6)) if use == "call" else model.head.weight.norm()

        if at == when and is_sharded(model) and rank() == 0:
            intruders.append(pool.submit(work))
            while not (intruders[-1].done() or model._shardwise.runtime.comm.thread.is_other):
                pass

    def program(model, rank, step):
        intrude(model, "between steps")
        with model.stem.register_forward_hook(lambda *_: intrude(model, "in forward")):
            plain_step(model, rank, step)
        intrude(model, "before the step")

    with ThreadPoolExecutor(1) as pool:
        check(Net, program)
    assert [each.result() for each in intruders] == [None] * 3 * (rank() == 0)


def test_all_ranks_train_or_generate_on_another_thread():
    model = on_a_thread(lambda: check(Net))
    assert_same(on_a_thread(lambda: model(torch.ones(6))), model(torch.ones(6)))
    model, tokens = check(llama, language_step), torch.tensor([[5, 6]])
    generate = lambda: model.generate(tokens, max_new_tokens=2)  # noqa: E731
    assert_same(on_a_thread(generate), generate())


@pytest.mark.cpu("a device does not survive a fork")
def test_a_forked_process_is_refused_at_once():
    model = sw.shard(Net())
    if (child := os.fork()) == 0:
        try:
            model(torch.ones(6))
        except RuntimeError as error:
            os._exit(7 if "forked process" in str(error) else 1)
        os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    plain_step(model, 0, 0)
