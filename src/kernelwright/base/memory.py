"""Makes running out of host memory an exception, where the system would kill the process."""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def host_memory_capped() -> Iterator[None]:
    """At the machine's physical memory. Only for processes of our own, never the user's."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [limit for limit in (physical, *before) if limit != resource.RLIM_INFINITY]
    resource.setrlimit(resource.RLIMIT_DATA, (min(limits), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
