"""deploy/slurm-job.sh under a real Slurm, with the guide's program: `make slurm-test`."""

import json
import os
import re
import shutil
import sysconfig
from pathlib import Path

import pytest

import shardkeep
from compare import assert_same
from servers import wait_until
from slurm import Slurm

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.geteuid() != 0 or not shutil.which("slurmctld"), reason="run `make slurm-test` as root"
    ),
]

ROOT = Path(__file__).parents[3]
# With the file `hold`, the job stays in its 31st step until it is signalled.
HOLD = """
import os, time
from torch.optim.optimizer import register_optimizer_step_pre_hook

workers = []

def hold(*_):
    if os.path.exists("with-a-worker") and not workers:
        data = torch.utils.data.DataLoader(range(9), num_workers=1, generator=torch.Generator(),
            worker_init_fn=lambda _: open(f"worker-{os.environ['RANK']}", "w").close())
        workers.append(iter(data))
    while step == 30 and os.path.exists("hold") and not signalled:
        open(f"held-{os.environ['RANK']}", "w").close()
        time.sleep(0.05)

register_optimizer_step_pre_hook(hold)
"""


def block(page, containing):
    blocks = re.findall(r"^```\w+\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)
    return next(it for it in blocks if containing in it)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    environment = os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    with Slurm(tmp_path_factory.mktemp("slurm"), environment) as slurm:
        yield slurm


class Job:
    """The guide's command, in `folder`."""

    def __init__(self, slurm, folder, *, held=False, program=None):
        self.slurm, self.folder = slurm, folder
        folder.mkdir(exist_ok=True)
        shutil.copy(ROOT / "deploy/slurm-job.sh", folder)
        program = program or HOLD + block("docs/guides/preemption.md", "signal.SIGTERM")
        (folder / "train.py").write_text(program)
        if held:
            (folder / "hold").touch()
        command = block("docs/guides/slurm.md", "sbatch")
        self.id = slurm("bash", "-ec", command, cwd=folder).split()[-1]
        if held:
            self._wait(lambda: len(list(folder.glob("held-*"))) == 2 or self.state() == "FAILED")

    def _wait(self, condition):
        try:
            wait_until(condition, "the job gets there", seconds=240)
        finally:
            print(self.output())

    def output(self):
        return "".join(it.read_text() for it in self.folder.glob(f"slurm-{self.id}.out"))

    def state(self):
        return re.search(r"JobState=(\w+)", self.slurm("scontrol", "show", "job", self.id))[1]

    def end(self):
        self._wait(lambda: self.state() not in ("PENDING", "RUNNING", "COMPLETING"))
        return self.state()

    def steps(self):
        with shardkeep.connect(self.folder / "checkpoints") as store:
            return [it.step for it in store.list("job")]

    def result(self):
        with shardkeep.connect(self.folder / "checkpoints") as store:
            return store.read("job/step-100")


def test_the_warning_saves_and_requeues_and_the_job_ends_as_an_unbroken_one(slurm, tmp_path):
    unbroken = Job(slurm, tmp_path / "unbroken")
    assert unbroken.end() == "COMPLETED"

    folder = tmp_path / "it's $(a) job"
    folder.mkdir()
    (folder / "with-a-worker").touch()
    job = Job(slurm, folder, held=True)
    wait_until(lambda: len(list(folder.glob("worker-*"))) == 2, "the loaders have workers")
    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=2")  # Slurm itself now warns it.
    wait_until(lambda: job.state() == "PENDING", "it is requeued", seconds=120)
    assert job.steps() == [25, 31]
    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=60", "StartTime=now")
    assert job.end() == "COMPLETED"
    assert job.steps() == [25, 31, 50, 75, 100]
    assert_same(job.result(), unbroken.result())


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, tmp_path):
    job = Job(slurm, tmp_path, held=True)
    slurm("scancel", job.id)
    assert job.end() == "CANCELLED"
    assert job.steps() == [25, 31]
    assert not (tmp_path / "checkpoints.env").exists()


def test_the_login_node_reaches_the_job_and_a_second_job_leaves_it_alone(slurm, tmp_path):
    job = Job(slurm, tmp_path, held=True)
    second = Job(slurm, tmp_path)
    assert second.end() == "FAILED"
    assert "another server" in second.output()

    secret = tmp_path / "checkpoints.env"
    assert secret.stat().st_mode & 0o077 == 0
    assert secret.read_text().split("=")[-1].strip() not in job.output()
    look = block("docs/guides/slurm.md", "source").strip()
    assert "job/step-25" in json.dumps(
        json.loads(slurm("bash", "-ec", f"{look} --json", cwd=tmp_path))
    )
    without = "source checkpoints.env; unset SHARDKEEP_TOKEN; shardkeep ls 2>&1 || true"
    assert "token" in slurm("bash", "-c", without, cwd=tmp_path)
    (tmp_path / "hold").unlink()
    assert job.end() == "COMPLETED"


def test_a_job_that_saves_nothing_on_the_warning_is_not_requeued(slurm, tmp_path):
    job = Job(slurm, tmp_path, program="import time; open('up', 'w'); time.sleep(600)")
    wait_until((tmp_path / "up").exists, "it runs")
    slurm("scancel", "--batch", "--signal=USR1", job.id)
    assert job.end() == "FAILED"


def test_a_task_that_crashes_fails_the_job_though_the_other_hangs(slurm, tmp_path):
    job = Job(slurm, tmp_path, program="import os, time; time.sleep(600 / int(os.environ['RANK']))")
    assert job.end() == "FAILED"
    assert "ZeroDivisionError" in job.output()


# Saves on SIGTERM, and then fails once there is a file `go`.
SAVES_AND_LINGERS = """
import os, pathlib, signal, time, shardkeep
element = os.environ.get("SLURM_ARRAY_TASK_ID", "")
signal.signal(signal.SIGTERM, lambda *_: pathlib.Path("warned" + element).touch())
pathlib.Path("up" + element + os.environ["RANK"]).touch()
while not os.path.exists("warned" + element):
    time.sleep(0.05)
alone = {"rank": 0, "world_size": 1, "job_id": str(os.getpid())}
shardkeep.connect().save("job/step-" + os.environ["RANK"], {}, **alone)
pathlib.Path("saved" + element).touch()
while not os.path.exists("go"):
    time.sleep(0.05)
raise SystemExit(1)
"""


def test_a_job_that_is_cancelled_after_its_warning_is_not_requeued(slurm, tmp_path):
    job = Job(slurm, tmp_path, program=SAVES_AND_LINGERS)
    wait_until(lambda: len(list(tmp_path.glob("up*"))) == 2, "it runs")
    slurm("scancel", "--batch", "--signal=USR1", job.id)
    wait_until((tmp_path / "saved").exists, "it saves")
    slurm("scancel", job.id)
    wait_until(lambda: "CANCELLED" in job.output(), "it is told")
    (tmp_path / "go").touch()
    assert job.end() == "CANCELLED"


def test_an_element_of_an_array_is_requeued_alone(slurm, tmp_path):
    shutil.copy(ROOT / "deploy/slurm-job.sh", tmp_path)
    (tmp_path / "train.py").write_text(SAVES_AND_LINGERS)
    (tmp_path / "go").touch()
    line = re.search("`(exec .*?)`", (ROOT / "docs/guides/slurm.md").read_text())[1]
    options = "--parsable", "--array=0-1", "--export=PATH,SLURM_CONF", "--cpus-per-task=2"
    array = slurm("sbatch", *options, "--wrap", line, cwd=tmp_path)
    wait_until(lambda: len(list(tmp_path.glob("up*"))) == 2, "both run")
    slurm("scancel", "--batch", "--signal=USR1", f"{array}_1")
    wait_until(lambda: "PENDING" in slurm("squeue", "-ho%T"), "one is requeued")
    assert sorted(slurm("squeue", "-ho%K %T").splitlines()) == ["0 RUNNING", "1 PENDING"]
    assert not (tmp_path / "warned0").exists()
    slurm("scancel", array)
