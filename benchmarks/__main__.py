"""Run the CPU benchmarks: all of them, or those named on the command line."""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks import (
    disk,
    dlrm,
    filters,
    freezes,
    learning,
    memory,
    modules,
    one_bit,
    planning,
    ram,
    ranks,
    search,
    serving,
    shipping,
    starting,
    training,
)
from benchmarks.measure import report
from benchmarks.workload import Workload

_CASES = [ram.float32, ram.int8, disk.page_cache, disk.partly_cached, disk.cold, disk.hit_rate]
_CASES += [ram.threads, ram.small_calls, ram.many_tables, memory.memory, memory.training_memory]
_CASES += [training.bag_step, dlrm.dlrm_step, dlrm.multi_hot, dlrm.dlrm_tiered]
_CASES += [dlrm.click_log, search.search, filters.own_filters, one_bit.one_bit, starting.first_use]
_CASES += [serving.http_lookups, serving.updates, modules.own_module, freezes.worst_waits]
_CASES += [ranks.sharded_step, ranks.sharded_bytes, ranks.sharded_search, ranks.trainer_modes]
_CASES += [planning.predicted_hits, planning.predicted_memory, planning.step_times]
_CASES += [planning.profiling, learning.grocer, learning.last_items, learning.daily_update]
_CASES += [learning.clicks, shipping.transfers, shipping.flat_costs]
CASES = {case.__name__: case for case in _CASES}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument(
        "--folder", help="a folder on the disk to test, with 40 GB free", default="."
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(unknown)}")
    if not Path(arguments.folder).is_dir():
        parser.error(f"there is no folder {arguments.folder}")
    torch.set_num_threads(1)
    workload = Workload()
    with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.folder) as scratch:
        chosen = [CASES[name] for name in arguments.cases or CASES]
        report(result for case in chosen for result in case(workload, Path(scratch)))
