"""A real Ray cluster of two nodes, which never leaves the loopback interface."""

import contextlib
import importlib.util
import ipaddress
import json
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
from typer.testing import CliRunner

from kernelwright.base.errors import BadInput
from kernelwright.cli.main import app
from kernelwright.judge.pool import Pool
from tests.judge.pool_jobs import doubling, eventually, is_gone, job_of, noting

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the extra ray")

# The compile stage leaves a file in the build folder, without which the judge's import fails.
NEEDS_ITS_BUILD = """
import os, pathlib, sys
built = pathlib.Path(os.environ["TRITON_CACHE_DIR"], "built")
if sys.argv[1].endswith("rehearsal"):
    built.parent.mkdir(exist_ok=True)
    built.touch()
assert built.exists() and __file__.startswith(os.environ["KERNELWRIGHT_HOME"])
"""


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Ray reads these when it is imported."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # or it looks for an outside IP
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    """Each node has a home of its own."""
    from ray._private import node, ray_constants
    from ray.cluster_utils import Cluster

    assert not ray_constants.ENABLE_RAY_CLUSTER
    # Even with dashboard and statistics off, that process would ask for the cloud's metadata.
    monkeypatch.setattr(node.Node, "start_api_server", lambda *_, **__: None)
    # Short, since it holds sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.setenv("HOME", folder)  # for Ray's token
        cluster = Cluster(shutdown_at_exit=False)
        options = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "no_monitor": True}
        try:
            for name in ("survivor", "victim"):
                monkeypatch.setenv("KERNELWRIGHT_HOME", str(tmp_path / name))
                cluster.add_node(num_cpus=1, include_log_monitor=False, **options)
            monkeypatch.setenv("KERNELWRIGHT_HOME", str(tmp_path / "client"))
            yield cluster
        finally:
            cluster.shutdown()


def addresses_in_use(processes):
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            ends = [end for each in process.net_connections() for end in (each.laddr, each.raddr)]
            found |= {ipaddress.ip_address(end.ip) for end in ends if end}
    return {getattr(address, "ipv4_mapped", None) or address for address in found}


def judges_on_a_node(process):
    """The other node goes on working, so a listed process may end at any moment."""
    try:
        named = "kernelwright.judge" in str(process.cmdline())
        return named and "RAY_RAYLET_PID" in process.environ()
    except psutil.Error:
        return False


@needs_ray
def test_no_job_is_lost_or_counted_twice_when_a_node_dies(cluster, tmp_path):
    stuck = tmp_path / "stuck"
    # The survivor waits for the victim, or it might end every job before the victim is given one.
    problem = f"""
import os, sys, time
if sys.argv[1].endswith("supervisor"):
    if "victim" in os.environ["KERNELWRIGHT_HOME"]:
        {noting(stuck)}
        time.sleep(999)
    while not os.path.exists({str(stuck)!r}):
        time.sleep(0.05)
"""
    factors = [2, 3, 2, 3]
    jobs = [
        job_of(tmp_path, f"# {number}{NEEDS_ITS_BUILD}{doubling(factor)}", problem)
        for number, factor in enumerate(factors)
    ]
    jobs[0] = replace(jobs[0], timed=True)
    jobs.append(job_of(tmp_path, doubling(), problem="raise KeyError('broken')"))
    with pytest.raises(BadInput, match="has no GPU"):
        Pool("cuda", ray=cluster.address)

    with ThreadPoolExecutor(1) as thread, Pool(ray=cluster.address) as pool:
        run = thread.submit(list, pool.run(jobs))
        eventually(lambda: stuck.exists() or run.done())
        assert stuck.exists(), run.result()
        started = psutil.Process().children(recursive=True)
        addresses = addresses_in_use([psutil.Process(), *started])
        assert addresses and all(address.is_loopback for address in addresses), addresses
        ours = list(filter(judges_on_a_node, started))
        [victim] = cluster.worker_nodes
        cluster.remove_node(victim, allow_graceful=False)
        ended = run.result(timeout=300)

    assert sorted(position for position, _ in ended) == list(range(len(jobs)))
    *verdicts, broken = (outcome for _, outcome in sorted(ended))
    assert [verdict.fault for verdict in verdicts] == [{3: "values"}.get(f) for f in factors]
    assert verdicts[0].evidence == "measured"
    assert isinstance(broken, BadInput) and str(jobs[-1].problem) in str(broken)
    assert not (tmp_path / "client").exists()
    assert ours
    eventually(lambda: all(map(is_gone, ours)), seconds=30)


def checked_through(address, job, *options):
    files = map(str, (job.problem, job.candidate))
    return CliRunner().invoke(app, ["check", *files, "--ray", address, "--json", *options])


def test_check_takes_its_verdict_or_its_error_from_a_pool(warm_pool, tmp_path):
    for problem, status, said in (("", 1, "rejected"), ("raise KeyError('broken')", 2, "broken")):
        done = checked_through("unused", job_of(tmp_path, doubling(3), problem), "--device", "cpu")
        assert done.exit_code == status and said in done.stdout


@needs_ray
@pytest.mark.long
def test_check_joins_a_cluster_that_has_lost_a_node(cluster, tmp_path):
    [victim] = cluster.worker_nodes
    cluster.remove_node(victim, allow_graceful=True)
    done = checked_through(cluster.address, job_of(tmp_path, NEEDS_ITS_BUILD + doubling()))
    assert (done.exit_code, json.loads(done.stdout)["evidence"]) == (0, "measured")
    assert not (tmp_path / "client").exists()


@needs_ray
def test_a_cluster_that_cannot_be_used_is_refused():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(BadInput, match="cannot join a Ray cluster"):
            Pool(ray=f"127.0.0.1:{unheard.getsockname()[1]}")
    for address in ("", "local", "127.0.0.1:99999"):
        with pytest.raises(BadInput, match="HOST:PORT"):
            Pool(ray=address)
    with pytest.raises(BadInput, match="cpu or cuda"):
        Pool("cuda:1", ray="")


@needs_ray
def test_a_missing_ray_client_is_named(monkeypatch):
    monkeypatch.setattr("ray.client_builder.get_ray_client_dependency_error", ImportError)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"ray://127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(BadInput, match=r"cannot join .*ray\[client\]"):
            Pool(ray=address)


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "kernelwright.judge.pool.cluster", raising=False)
    with pytest.raises(BadInput, match=r"kernelwright\[ray\]"):
        Pool(ray="")
