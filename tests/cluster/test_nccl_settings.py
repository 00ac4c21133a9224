"""What ringfill asks of NCCL, on hosts where the emulator's stand-in fails as the real one does."""

import json

import pytest

from cluster.hosts import obstacle
from harness import EMULATED, only_message, run_unlike

pytestmark = pytest.mark.skipif(not EMULATED.exists(), reason="ringfill-emulated needs the CUDA toolkit")

# Runs its arguments after the first, with so many active InfiniBand ports, in a view of /sys that is its own.
WITH_PORTS = """
set -e
mount -t tmpfs ports /sys/class
for card in $(seq $0); do
    port=/sys/class/infiniband/mlx5_$card/ports/1
    mkdir -p $port
    echo '4: ACTIVE' >$port/state
    echo '200 Gb/sec (4X HDR)' >$port/rate
done
exec "$@"
"""


@pytest.fixture
def pair(model, tmp_path):
    """pair(first, second) runs two ranks, each after its own variables and commands."""

    def run(first=(), second=(), flags=()):
        job = [EMULATED, "run", "--model", model, "--ids-file", tmp_path / "ids", "--speeds", "1,1", "--json", *flags]
        (tmp_path / "ids").write_text("7 " * 200)
        faults = f"RINGFILL_EMULATOR_NCCL_FAULTS={tmp_path}"
        return run_unlike(*(["env", faults, *own, *job] for own in (first, second)), program=EMULATED)

    return run


def started(done, folder):
    """The settings with which both ranks started NCCL, in a job that succeeded."""
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((folder / f"started.{rank}").read_text()) for rank in (0, 1))
    assert first == second
    return first


def test_thread_blocks_are_neither_capped_nor_clustered(pair, tmp_path):
    settings = started(pair(), tmp_path)
    assert (settings["maxCTAs"], settings["cgaClusterSize"], settings["blocking"]) == (None, 0, 0)


@pytest.mark.parametrize(("version", "blocking"), [(21801, 1), (22304, 1), (22403, 0)])
def test_no_release_opens_an_exclusive_gpu_0_from_another_rank(version, blocking, pair, tmp_path):
    (tmp_path / "gpu-is-exclusive.1").touch()
    release = [f"RINGFILL_EMULATOR_NCCL={version}"]
    assert started(pair(release, release), tmp_path)["blocking"] == blocking


def test_nvls_is_off_unless_the_user_asks(pair, tmp_path):
    (tmp_path / "fabric-is-faulty.1").touch()
    started(pair(), tmp_path)
    assert "NVLS" in only_message(pair(["NCCL_NVLS_ENABLE=1"]), 1)


def test_unlike_gpus_agree_on_their_channels(pair, tmp_path):
    h100 = ["RINGFILL_EMULATOR_ARCH=90"]
    assert started(pair(h100), tmp_path)["channels"] == 2
    assert started(pair(h100, h100), tmp_path)["channels"] == 4


def test_a_variable_that_one_rank_has_holds_for_all(pair, tmp_path):
    assert started(pair([], ["NCCL_NCHANNELS_PER_NET_PEER=8"]), tmp_path)["channels"] == 8
    message = only_message(pair(["NCCL_NET=IB"], ["NCCL_NET=Socket"]), 2)
    assert "disagree on NCCL_NET" in message and "'IB'" in message and "'Socket'" in message


@pytest.mark.parametrize(("ports", "network"), [((1, 0), "Socket"), ((1, 1), "IB")])
def test_hosts_agree_on_a_network_that_all_have(ports, network, pair, tmp_path):
    if why := obstacle():
        pytest.skip(why)
    for rank in (0, 1):
        if ports[rank]:
            (tmp_path / f"has-rdma.{rank}").touch()
    done = pair(*(["unshare", "--mount", "sh", "-c", WITH_PORTS, count] for count in ports))
    assert started(done, tmp_path)["network"] == network
    assert ("NCCL uses TCP" in done.stderr) == (network == "Socket")


@pytest.mark.parametrize(("masks", "transport"), [((0, 0), "mpi"), ((0, 1), "nccl")], ids=["cgroup", "variable"])
def test_ranks_that_each_see_one_gpu(masks, transport, pair):
    """Slurm's device cgroups make each task's GPU its number 0."""
    ranks = [
        ["RINGFILL_EMULATOR_GPUS=1", f"RINGFILL_EMULATOR_FIRST_GPU={rank}", f"CUDA_VISIBLE_DEVICES={mask}"]
        for rank, mask in enumerate(masks)
    ]
    done = pair(*ranks)
    assert json.loads(done.stdout)["transport"] == transport, done.stderr
    assert ("--gpus-per-node, not --gpus-per-task" in done.stderr) == (transport == "mpi")
