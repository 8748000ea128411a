"""librdkafka's mock cluster as a program, which prints its brokers.

Each line of its input is a JSON list: the name of a function `rd_kafka_mock_NAME`, and its
arguments after the cluster. Python's client has none of them, so they are called through ctypes.
"""

import ctypes
import json
import sys

from confluent_kafka import cimpl


def as_argument(value):
    if isinstance(value, list):
        return (ctypes.c_int * len(value))(*value)
    return value.encode() if isinstance(value, str) else ctypes.c_long(value)


def main():
    library = ctypes.CDLL(cimpl.__file__)  # which also finds the names of what that links to

    def new(name, *arguments):
        function = getattr(library, f"rd_kafka_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*map(as_argument, arguments)))

    settings = new("conf_new")
    library.rd_kafka_conf_set(settings, b"log_level", b"0", None, as_argument(0))
    cluster = new("mock_cluster_new", new("new", 0, settings.value, 0, 0).value, 3)
    brokers = new("mock_cluster_bootstraps", cluster.value)
    print(ctypes.string_at(brokers).decode(), flush=True)
    for name, *arguments in map(json.loads, sys.stdin):
        getattr(library, f"rd_kafka_mock_{name}")(cluster, *map(as_argument, arguments))
        print("done", flush=True)


if __name__ == "__main__":
    main()
