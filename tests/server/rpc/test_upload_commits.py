"""Uploads that share a transaction get their own results."""

import asyncio

from safetensors.numpy import save_file

from fedwarden_common.files import compute_file_digest
from fedwarden_server.engine.admission import ReceivedUpload, Upload
from fedwarden_server.rpc.upload_commits import UploadCommitter
from fedwarden_server.runtime.state_executor import StateExecutor
from fedwarden_server.storage.rows import ClientRow
from support.harness import shift_weights


def receive_uploads(fixture, deltas):
    """Opens a round for all but the last client of `deltas`, and validates an upload of each."""
    engine, uploads = fixture.engine, []
    engine.journal.clients.put(*(ClientRow(name=name) for name in deltas))
    base = fixture.read_model(engine.open_round(list(deltas)[:-1]).base)
    admission = engine.admission.admit_upload(Upload("a", 1, "", 10))
    for name, delta in deltas.items():
        save_file(shift_weights(base, delta), path := engine.directory.incoming / name)
        upload = Upload(name, 1, compute_file_digest(path), 10)
        result = admission.validate_update(upload, path, engine.directory.manifest.layout)
        uploads.append(ReceivedUpload(upload, path, result))
    return uploads


async def commit_together(engine, uploads):
    executor = StateExecutor(engine.directory, engine.journal)
    commit_upload = UploadCommitter(executor, engine.admission).commit_upload
    results = await asyncio.gather(*map(commit_upload, uploads), return_exceptions=True)
    return results, executor.snapshot


def test_simultaneous_uploads_share_one_commit(make_fixture):
    fixture, statements = make_fixture(), []
    uploads = receive_uploads(fixture, {"a": 1, "b": 2, "nan": float("nan"), "unselected": 1})
    fixture.engine.journal.connection.set_trace_callback(statements.append)
    (*rows, error), snapshot = asyncio.run(commit_together(fixture.engine, uploads))
    assert statements.count("COMMIT") == 1
    assert [row.outcome for row in rows] == ["accepted", "accepted", "refused"]
    assert error.refusal == "not_asked"
    assert list(snapshot.participations.values()) == rows
    assert fixture.engine.journal.participations.get_by_round(1) == rows
    assert not any(upload.path.exists() for upload in uploads)


def test_a_storage_error_acknowledges_no_upload_of_the_batch(make_fixture):
    fixture = make_fixture()
    uploads = receive_uploads(fixture, {"a": 1, "b": 2, "unselected": 1})[:2]
    uploads[1].path.unlink()
    results, _ = asyncio.run(commit_together(fixture.engine, uploads))
    assert [type(result) for result in results] == [FileNotFoundError] * 2
    assert not fixture.engine.journal.participations.get_accepted(1)


def test_streams_run_before_the_events_of_a_batch_are_published(make_fixture):
    fixture, order = make_fixture(), []
    uploads = receive_uploads(fixture, {"a": float("nan"), "unselected": 1})

    async def commit_upload():
        engine, loop = fixture.engine, asyncio.get_running_loop()
        executor = StateExecutor(engine.directory, engine.journal)
        executor.directive_listeners.append(lambda name: loop.call_soon(order.append, name))
        executor.event_listeners[:] = [lambda event: order.append(event.name)]
        await UploadCommitter(executor, engine.admission).commit_upload(uploads[0])
        order.append("receipt")

    asyncio.run(commit_upload())
    assert order == ["a", "update.refused", "receipt"]
