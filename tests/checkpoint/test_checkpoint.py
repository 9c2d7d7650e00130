"""Checkpoints, claims and logs, on a local disk and on a stand-in for Cloud Storage."""

import contextlib
import json
import os
import resource
import time
import uuid

import gcsfs
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax._src.compilation_cache import compress_executable
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tests.pods.emulator import BUCKET, Emulator
from tpuframe.checkpoint import reader, writer
from tpuframe.checkpoint.checksum import checksums, file_checksums
from tpuframe.checkpoint.claim import Lease, claim
from tpuframe.checkpoint.compile_cache import caching_in
from tpuframe.checkpoint.metrics_log import MetricsLog, read_metrics
from tpuframe.checkpoint.writer import CheckpointWriter
from tpuframe.errors import RunError, UserError
from tpuframe.storage import names_in, naming_outages, to_path, write_atomically


@pytest.fixture(scope="module")
def emulator():
    """The only one that this process talks to, since TensorStore reads its address once."""
    before = dict(os.environ)
    with contextlib.closing(Emulator()) as server:
        os.environ.update(server.environment)
        yield server
    os.environ.clear()
    os.environ.update(before)
    assert server.strays == []


@pytest.fixture
def bucket(emulator):
    return to_path(f"gs://{BUCKET}/{uuid.uuid4().hex}")


@pytest.fixture(params=["tmp_path", "bucket"])
def run_dir(request):
    return to_path(request.getfixturevalue(request.param))


def sharded(values, *spec):
    mesh = Mesh(np.array(jax.devices()).reshape(4, 2), ("a", "b"))
    return jax.device_put(values, NamedSharding(mesh, PartitionSpec(*spec)))


def weights(step):
    return np.random.default_rng(step).normal(size=(64, 32)).astype(np.float32)


def save(run_dir, *steps, keep=3, best=None):
    with contextlib.closing(CheckpointWriter(run_dir, keep)) as saver:
        for step in steps:
            saver.save(step, {"w": sharded(weights(step), "a")}, {}, lambda x: x == best)


def restore(run_dir):
    target = jax.ShapeDtypeStruct((64, 32), np.float32, sharding=sharded(weights(0), "b").sharding)
    restored = reader.restore(run_dir, lambda record: {"w": target})
    np.testing.assert_array_equal(restored.arrays["w"], weights(restored.step))
    return restored


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_the_newest_and_the_best_are_kept(run_dir):
    save(run_dir, 1, 2, 3, 4, keep=2, best=1)
    assert sorted(names_in(run_dir / "checkpoints")) == ["1", "3", "4"]
    assert restore(run_dir).step == 4


def test_an_array_checksum_ignores_the_mesh_and_sees_a_bit_or_a_swap():
    flipped = weights(0)
    flipped.view(np.uint32)[5, 7] ^= 1
    arrays = {"flipped": flipped, "swapped": weights(0)[::-1], "rows": weights(0)}
    sums = checksums({name: sharded(x, "a") for name, x in arrays.items()})
    assert len(set(sums.values())) == 3
    assert checksums({"rows": sharded(weights(0), "b", "a")})["rows"] == sums["rows"]


def test_a_file_checksum_is_crc32c_everywhere(run_dir):
    write_atomically(run_dir / "digits", b"123456789")
    assert file_checksums(run_dir, lambda _: True) == {"digits": [9, 0xE3069283]}


def test_damage_to_any_file_is_named_and_falls_back(tmp_path, caplog):
    save(to_path(tmp_path), 1, 2)
    folder = tmp_path / "checkpoints/2"
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert len(files) > 5
    for file in files:
        sound = file.read_bytes()
        middle = len(sound) // 2
        flipped = sound[:middle] + bytes([sound[middle] ^ 1]) + sound[middle + 1 :]
        for corrupt in (flipped, sound[:middle], None):
            file.unlink() if corrupt is None else file.write_bytes(corrupt)
            caplog.clear()
            assert restore(to_path(tmp_path)).corrupt_steps == [2]
            (message,) = (r.getMessage() for r in caplog.records if r.levelname != "INFO")
            assert f"{folder} is corrupt" in message and str(file.relative_to(folder)) in message
        file.write_bytes(sound)
    assert restore(to_path(tmp_path)).step == 2


def test_a_corrupt_checkpoint_is_set_aside_and_its_step_saved_again(run_dir):
    save(run_dir, 1)
    for _ in range(2):
        save(run_dir, 2)
        write_atomically(run_dir / "checkpoints/2/state/_METADATA", b"{}")
        assert restore(run_dir).corrupt_steps == [2]
        reader.set_aside(run_dir, 2)
    assert reader.saved_steps(run_dir) == [1]
    assert sorted(names_in(run_dir / "damaged")) == ["2", "2.1"]
    assert (run_dir / "damaged/2/state/_METADATA").read_bytes() == b"{}"


def test_with_no_sound_checkpoint_the_run_is_refused(run_dir):
    save(run_dir, 1)
    (run_dir / "checkpoints/1/record.json").unlink()
    with pytest.raises(UserError, match="every checkpoint tried .* is corrupt"):
        restore(run_dir)


def test_a_later_format_is_refused(tmp_path):
    save(to_path(tmp_path), 1)
    (tmp_path / "checkpoints/1/record.json").write_text(reader.seal({"format_version": 3}))
    with pytest.raises(UserError, match="format version 3; upgrade"):
        restore(to_path(tmp_path))


def test_an_unfinished_upload_is_no_checkpoint_and_is_discarded(bucket):
    save(bucket, 1, 2)
    write_atomically(bucket / f"checkpoints/2{reader.UNFINISHED}", b"")
    assert restore(bucket)[::3] == (1, [])
    save(bucket)
    assert names_in(bucket / "checkpoints") == ["1"]


def test_a_full_disk_at_a_checkpoint_keeps_the_last_one(tmp_path, caplog):
    run_dir = to_path(tmp_path)
    save(run_dir, 1, keep=1)
    with pytest.raises(RunError, match="checkpoints/2 .* disk is full"), files_limited_to(1000):
        save(run_dir, 2, keep=1)
    assert os.listdir(tmp_path / "checkpoints") == ["1"]
    assert restore(run_dir).step == 1
    assert [r.getMessage() for r in caplog.records if r.levelname != "INFO"] == []


def test_a_full_disk_at_the_log_is_a_warning_and_loses_no_line(tmp_path, caplog):
    run_dir, figures = to_path(tmp_path), {"loss": 1 / 3}
    log = MetricsLog(run_dir, 0)
    log.write(1, figures)
    limit = (tmp_path / "metrics.jsonl").stat().st_size + 10
    with files_limited_to(limit):
        log.write(2, figures)
    assert "metrics.jsonl cannot be written" in caplog.text
    assert read_metrics(run_dir) == [{"step": 1, **figures}]
    log.close()
    assert read_metrics(run_dir) == [{"step": step, **figures} for step in (1, 2)]


def test_a_resumed_log_forgets_later_steps(run_dir):
    for resumed_step, steps in ((0, (1, 2, 3)), (2, (3, 4))):
        with contextlib.closing(MetricsLog(run_dir, resumed_step)) as log:
            for step in steps:
                log.write(step, {"loss": float(resumed_step)})
    assert [tuple(x.values()) for x in read_metrics(run_dir)] == [(1, 0), (2, 0), (3, 2), (4, 2)]
    assert len(names_in(run_dir / "tensorboard")) == 2


def test_a_cache_entry_cut_short_is_removed(tmp_path):
    folder, entry = tmp_path / "compilation_cache", compress_executable(os.urandom(1000))
    folder.mkdir()
    for name, size in {"whole": len(entry), "short": 500, "empty": 0}.items():
        (folder / f"{name}-cache").write_bytes(entry[:size])
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    try:
        with caching_in(to_path(tmp_path)):
            assert os.listdir(folder) == ["whole-cache"]
    finally:
        jax.config.update("jax_compilation_cache_dir", before)


def test_a_claim_excludes_others_until_it_is_released(run_dir):
    take = (
        (lambda: Lease(run_dir, 1.2)) if str(run_dir).startswith("gs") else lambda: claim(run_dir)
    )
    first = take()
    with pytest.raises(UserError, match=rf"in use by another run \(process {os.getpid()} on"):
        take()
    first.check()
    first.release()
    take().release()


def test_a_dead_runs_lease_lapses(bucket):
    write_atomically(bucket / ".claim", json.dumps({"host": "elsewhere", "pid": 1}))
    began = time.monotonic()
    Lease(bucket, seconds=0.3).release()
    assert time.monotonic() - began >= 0.3
    assert not (bucket / ".claim").exists()


def test_a_run_whose_lease_was_taken_stops(bucket):
    lease = Lease(bucket, seconds=0.3)
    write_atomically(bucket / ".claim", json.dumps({"host": "elsewhere", "pid": 1}))
    lease._thread.join(10)
    with pytest.raises(RunError, match=r"process 1 on elsewhere\) has taken"):
        lease.check()
    lease.release()
    assert (bucket / ".claim").exists()


def test_a_missing_bucket_is_named(emulator):
    with pytest.raises(UserError, match="check that the bucket exists"):
        claim(to_path("gs://absent/run"))


def test_a_checkpoint_that_cannot_be_copied_aside_stays(bucket, emulator, monkeypatch):
    save(bucket, 1)
    before = emulator.names("")
    monkeypatch.setattr(emulator, "refuses", lambda method, path: "rewriteTo" in path)
    with pytest.raises(OSError):
        reader.set_aside(bucket, 1)
    assert emulator.names("") == before


def test_a_failed_prune_warns_and_the_next_save_makes_up(bucket, emulator, monkeypatch, caplog):
    monkeypatch.setattr(writer, "_RETRY_PAUSES", (0,))
    with monkeypatch.context() as patch:
        patch.setattr(emulator, "refuses", lambda verb, path: verb == "DELETE" and "/1/" in path)
        save(bucket, 1, 2, keep=1)
    assert "an old checkpoint could not be removed" in caplog.text
    assert reader.saved_steps(bucket) == [2]
    save(bucket, 3, keep=1)
    assert names_in(bucket / "checkpoints") == ["3"]


def test_stock_orbax_restores_a_checkpoint(run_dir):
    save(run_dir, 1)
    arrays = ocp.PyTreeCheckpointer().restore(run_dir / "checkpoints/1/state")
    np.testing.assert_array_equal(arrays["w"], weights(1))


def test_a_reader_moves_on_from_a_checkpoint_that_is_pruned_under_it(tmp_path, caplog):
    def choose_targets(manifest):
        if manifest["step"] == 1:
            save(to_path(tmp_path), 2, keep=1)
        return {"w": jax.ShapeDtypeStruct((64, 32), np.float32, sharding=sharded(0).sharding)}

    save(to_path(tmp_path), 1)
    assert reader.restore(to_path(tmp_path), choose_targets)[::3] == (2, [])
    assert "corrupt" not in caplog.text


def test_a_lasting_outage_is_a_message_and_no_fault_of_the_user():
    with pytest.raises(RunError, match="Cloud Storage failed: .*503"), naming_outages():
        raise gcsfs.retry.HttpError({"code": 503, "message": "Service Unavailable"})
