"""One GPU as one rank of a large world, beside FSDP2: a training step, and building a shard.

This is a simulation. No other rank exists: each collective is a copy on a stream of its own,
followed by a pause for as long as its bytes would take on the wire. Both contenders get the same
stand-in.
"""

import argparse
import functools
import statistics
import time
import warnings
from typing import Any

import harness
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import shardtensor
from shardtensor.cli.measure import measured

POLICY = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
GIB = 1 << 30


class Done(dist.Work):
    def __init__(self, event: Any, tensors: list[Tensor]) -> None:
        super().__init__()
        self.event, self.tensors = event, tensors

    def wait(self, timeout: Any = None) -> bool:
        self.event.wait()
        self.tensors = []
        return True


class Wire(dist.ProcessGroup):
    """A process group whose other ranks hold the same values as this one."""

    bytes_per_second = 0.0

    def __init__(self, store: Any, rank: int, size: int, timeout: Any) -> None:
        super().__init__(rank, size)
        self.stream = torch.Stream()

    def getBackendName(self) -> str:
        return "fake"

    def carry(self, pairs: list[tuple[Tensor, Tensor]], options: Any) -> Done:
        """Copy each pair's second tensor to its first, in the time that the larger takes."""
        nbytes = sum(max(a.nbytes, b.nbytes) for a, b in pairs) * (1 - 1 / self.size())
        # As NCCL does, a call that is not asynchronous runs on the caller's stream.
        callers = torch.accelerator.current_stream()
        stream = self.stream if getattr(options, "asyncOp", True) else callers
        stream.wait_stream(callers)
        with stream, torch.no_grad():
            for target, source in pairs:
                length = min(target.numel(), source.numel())
                target.view(-1, length).copy_(source.view(-1)[:length].clone())
            if stream.device.type == "cuda":  # no other has a kernel that only takes time
                torch.cuda._sleep(int(nbytes / self.bytes_per_second * cycles_per_second()))
            event = stream.record_event()
        return Done(event, [tensor for pair in pairs for tensor in pair])

    def one(self, target: Tensor, source: Tensor, options: Any = None) -> Done:
        return self.carry([(target, source)], options)

    def several(self, targets: list[Tensor], sources: list[Tensor], options: Any = None) -> Done:
        return self.carry(list(zip(targets, sources, strict=True)), options)

    def in_place(self, tensors: Any, options: Any = None) -> Done:
        listed = [tensors] if isinstance(tensors, Tensor) else tensors
        return self.several(listed, listed, options)

    _allgather_base = all_gather_single = _reduce_scatter_base = reduce_scatter_single = one
    allgather_into_tensor_coalesced = all_gather_single_coalesced = several
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced = several
    allreduce = allreduce_coalesced = broadcast = reduce = in_place

    @property
    def group_name(self) -> str:
        return self.given_name

    def _set_group_name(self, name: str) -> None:
        self.given_name = name


@functools.cache
def cycles_per_second() -> float:
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    torch.cuda._sleep(10**8)
    stop.record()
    stop.synchronize()
    return 10**8 / start.elapsed_time(stop) * 1000


def start_world(ranks: int, device: torch.device, gigabytes: float) -> None:
    warnings.simplefilter("ignore")
    if device.type == "cuda":
        cycles_per_second()
    Wire.bytes_per_second = gigabytes * 1e9
    dist.Backend.register_backend("fake", Wire, devices=["cpu", device.type])
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)


def ours(config: Any, device: torch.device) -> nn.Module:
    from transformers import LlamaForCausalLM

    with shardtensor.init(device=device):
        model = LlamaForCausalLM(config)
    return shardtensor.wrap(model, precision=POLICY, broadcast_buffers=False)


def fsdp2(config: Any, device: torch.device) -> nn.Module:
    from transformers import LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=POLICY)
    model.to_empty(device=device).init_weights()
    return model


METHODS = {"shardtensor": ours, "FSDP2": fsdp2}


def build(name: str, size: str, ranks: int, options: argparse.Namespace) -> harness.Figures:
    device = torch.device(options.device)
    start_world(ranks, device, options.gigabytes)
    METHODS[name](harness.llama_config("tiny"), device)
    with measured(device) as cost:
        model = METHODS[name](harness.llama_config(size), device)
    del model
    return {"seconds": cost.seconds, "peak": cost.peak_bytes / GIB}


def train(name: str, size: str, ranks: int, options: argparse.Namespace) -> harness.Figures:
    device, config, times = torch.device(options.device), harness.llama_config(size), []
    start_world(ranks, device, options.gigabytes)
    with measured(device) as cost:
        model = METHODS[name](config, device)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        tokens = torch.randint(config.vocab_size, (1, options.tokens), device=device)
        for _ in range(2 + options.steps):
            start = time.perf_counter()
            model(tokens, labels=tokens).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            torch.get_device_module(device).synchronize()
            times.append(time.perf_counter() - start)
    return {"seconds": statistics.median(times[2:]), "peak": cost.peak_bytes / GIB}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512])
    parser.add_argument("--gigabytes", type=float, default=150, help="a second, on the wire")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU here.")
    options.device = "cuda"
    jobs = [(train, "8B", ranks) for ranks in options.ranks] + [(build, "70B", 64)]
    contenders = {
        (job.__name__, size, ranks, name): functools.partial(
            harness.run, job, 1, name, size, ranks, options, group=False
        )
        for job, size, ranks in jobs
        for name in METHODS
    }
    results = harness.in_turns(contenders, options.repeats)
    print("A simulation of one rank")
    harness.print_table(
        ("Job", "Llama", "Ranks", "Method", "Seconds", "÷ FSDP2", "Peak GiB"),
        (
            (*key, f["seconds"], f["seconds"] / results[(*key[:3], "FSDP2")]["seconds"], f["peak"])
            for key, f in results.items()
        ),
    )


if __name__ == "__main__":
    main()
