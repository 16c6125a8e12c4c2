"""The simulated accelerator notices the mistakes that a GPU would punish only now and then."""

import threading

import pytest
import ranks
import torch
import torch.distributed as dist


def read_on_another_stream(waits):
    x, side = torch.ones(4, device="sim") * 2, torch.Stream("sim")
    if waits:
        side.wait_stream(torch.accelerator.current_stream())
    with side:
        x.sum()
    torch.sim.synchronize()


def launch_two_communicators(in_one_order):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:  # which connects them
        dist.all_reduce(torch.ones(1, device="sim"), group=group)
    order = groups if in_one_order or dist.get_rank() else groups[::-1]
    for work in [
        dist.all_reduce(torch.ones(1, device="sim"), group=g, async_op=True) for g in order
    ]:
        work.wait()


@pytest.mark.parametrize("work", [read_on_another_stream, launch_two_communicators])
def test_a_race_fails_the_test(work):
    ranks.run(2, work, True, on="sim")
    with pytest.raises(ranks.RankFailure, match="race"):
        ranks.run(2, work, False, on="sim")


def read_behind_a_collective():
    x, is_read = torch.ones(1, device="sim"), threading.Event()
    if dist.get_rank() == 0:
        torch.sim.queue_collective()
        device = x.device
        reading = threading.Thread(
            target=lambda: (torch.sim.set_device(device), x.cpu(), is_read.set())
        )
        reading.start()
        assert not is_read.wait(0.2)
        dist.send(torch.zeros(1), 1)
        reading.join()
    else:
        dist.recv(torch.zeros(1), 0)
        torch.sim.queue_collective().join()


def test_a_collective_holds_its_stream():
    ranks.run(2, read_behind_a_collective, on="sim")
