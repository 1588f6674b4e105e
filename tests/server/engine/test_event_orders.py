"""Rounds and standing under random orders of events, through the coordinator's `StateExecutor`.

Each update marks one weight, chosen by its round and sender. So the models themselves show whose
updates are in them, whatever the journal claims.
"""

import asyncio
import shutil
import sqlite3
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import Phase as Stage
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from safetensors.numpy import load_file, save_file

from fedwarden_common.errors import FedwardenError
from fedwarden_common.standing import EXCLUDED_STANDINGS, Standing
from fedwarden_server.admin.actions import Action, apply_action
from fedwarden_server.analysis.jobs import AnalysisResult
from fedwarden_server.detection.finding import DetectionResult, Finding
from fedwarden_server.engine.round_engine import RoundEngine
from fedwarden_server.engine.update_validation import UpdateRejectedError
from fedwarden_server.runtime.state_executor import StateExecutor, StateSnapshot
from fedwarden_server.storage.rows import ClientRow, ParticipationStatus, RoundPhase
from support.harness import create_run_directory

NAMES, ROUNDS = "abcd", 60
client_names, client_sets = st.sampled_from(NAMES), st.sets(st.sampled_from(NAMES))
SEEN_EVENTS = set()  # the kinds of event that the runs have reached


class EventOrderMachine(RuleBasedStateMachine):
    def __init__(self, defence):
        super().__init__()
        self.root, self.loop = Path(tempfile.mkdtemp()), asyncio.new_event_loop()
        model = torch.nn.Linear(len(NAMES), ROUNDS + 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        self.directory = create_run_directory(
            self.root,
            model,
            run={"rounds": ROUNDS, "keep_updates": 3, "keep_models": 2},
            defence={"detector": "warden"} | defence,
            aadd={"disconnect_rounds": 2},
        )
        self.reader = self.directory.open_journal()  # another connection sees only commits
        self.reader.clients.put(*(ClientRow(name=name) for name in NAMES))
        self.forbidden_updates = set()  # (round, client) pairs that may be in no model
        self.published_events, self.uncommitted_events, self.executor = [], [], None
        self.restart()

    @initialize(preplay=st.sampled_from([True, False]))
    def begin(self, preplay):
        """Random steps seldom get a client approved and then banned."""
        if preplay:
            self.run_rounds(4, "")
            self.run_rounds(12, "a")

    def teardown(self):
        self.loop.run_until_complete(self.executor.close())
        self.reader.close()
        self.loop.close()
        shutil.rmtree(self.root)

    @rule()
    def restart(self):
        async def replace():
            if self.executor:
                await self.executor.close()
            return StateExecutor(self.directory, self.engine.journal)

        self.engine = RoundEngine(self.directory, durable=False)
        self.executor = self.loop.run_until_complete(replace())
        self.executor.event_listeners[:] = [self.record_event]

    def record_event(self, event):
        SEEN_EVENTS.add(event.name)
        self.published_events.append(event)
        if self.reader.events.select_first("id = ?", event.id) != event:
            self.uncommitted_events.append(event)

    def run_step(self, function, *arguments, how="write", **options):
        with suppress(UpdateRejectedError):
            run_step = partial(function, *arguments, **options)
            return self.loop.run_until_complete(getattr(self.executor, how)(run_step))

    @rule(away=client_sets)
    def open(self, away):
        self.run_step(self.engine.open_round, set(NAMES) - away)

    @rule(away=client_sets)
    def expand_cohort(self, away):
        if self.executor.snapshot.round.phase is RoundPhase.OPEN:
            self.run_step(self.engine.expand_cohort, set(NAMES) - away)

    @rule(name=client_names, ahead=st.integers(-2, 1), mark=st.sampled_from([1, 0.5, np.nan]))
    def upload(self, name, ahead, mark):
        latest = self.executor.snapshot.round.number
        number = min(max(1, latest + ahead), ROUNDS)
        weights = self.read_weights(self.reader.get_round(min(number, latest)).base)
        weights[number, NAMES.index(name)] += mark
        save_file({"weight": weights}, path := self.directory.incoming / name)
        self.run_step(self.engine.submit_update, name, number, path, 10, how="write_row")

    @rule(name=client_names)
    def skip(self, name):
        self.run_step(
            self.engine.admission.skip_round,
            self.executor.snapshot.round.number,
            name,
            how="write_row",
        )

    @rule(away=client_sets)
    def close(self, away):
        snapshot = self.executor.snapshot
        if snapshot.round.phase is RoundPhase.OPEN and snapshot.previous_round_verified:
            excluded = [
                name for name in NAMES if snapshot.clients[name].standing in EXCLUDED_STANDINGS
            ]
            self.forbidden_updates |= {(snapshot.round.number, name) for name in excluded}
            self.run_step(
                self.engine.close_round, snapshot.round.number, next_available=set(NAMES) - away
            )

    @rule(flagged=client_sets, commits=st.booleans())
    def commit_findings(self, flagged, commits):
        if not (job := self.run_step(self.engine.advance_to_job)):
            return
        # The others come close, so that a ban reaches back over their earlier rounds.
        scores = {s.client: 9 if s.client in flagged else 0.7 for s in job.updates}
        findings = {
            name: Finding(flagged=x > 1, score=x, threshold=1) for name, x in scores.items()
        }
        result = AnalysisResult(
            round=job.round, detections={"warden": DetectionResult(findings=findings)}
        )
        if commits:
            self.run_step(self.engine.finish_job, result)
            self.run_step(lambda: self.engine.advance_to_job())
            return
        db = self.engine.journal.connection
        db.set_authorizer(lambda _, what, *__: sqlite3.SQLITE_DENY * (what == "COMMIT"))
        with pytest.raises(OSError, match="journal"):
            self.run_step(self.engine.finish_job, result)
        db.set_authorizer(None)

    @rule(rounds=st.sampled_from([4, 3, 1]), flagged=st.sampled_from(["a", "bc", "", "d"]))
    def run_rounds(self, rounds, flagged):
        """Whole rounds in the usual order, so that a run gets far enough to ban and retract."""
        for index in range(rounds):
            self.open(set())
            for name in NAMES:
                self.upload(name, 0, 1)
            self.commit_findings(flagged if index else set(), True)
            self.close(set())
            self.check_models_match_journal()

    @rule(verb=st.sampled_from(["ban", "unban", "vouch", "release", "rollback"]), name=client_names)
    def apply_operator_action(self, verb, name):
        action = Action(
            verb=verb, client=name, round=max(0, self.executor.snapshot.round.number - 2)
        )
        with suppress(FedwardenError):
            self.run_step(apply_action, self.directory, self.engine.journal, action, "olga")

    def read_weights(self, digest):
        return load_file(self.directory.get_model_path(digest))["weight"]

    def get_marked_updates(self, digest):
        weights = self.read_weights(digest)
        assert weights.min() > -1e-4, "an update was retracted twice"
        assert weights.sum(axis=1).max() < 1 + 1e-4, "an update counts twice"
        return {(int(number), NAMES[index]) for number, index in np.argwhere(weights > 1e-4)}

    def get_expected_updates(self, number, as_of):
        """Whose updates the journal says are in a round's verified model."""
        if number == 0:
            return set()
        source = self.reader.get_round(number).restored_from
        if source is not None and source != number:
            return self.get_expected_updates(source, source)
        approved = self.reader.participations.select(
            "round = ? AND cleared AND coalesce(retracted_in > ?, 1)", number, as_of
        )
        return self.get_expected_updates(number - 1, as_of) | {
            (number, row.client) for row in approved
        }

    @invariant()
    def check_models_match_journal(self):
        vetted = self.reader.get_latest_verified_round()
        assert self.get_marked_updates(vetted.vetted) == self.get_expected_updates(
            vetted.number, vetted.number
        )
        for round_ in self.reader.rounds.select_newest(2):
            for digest in filter(None, (round_.model, round_.vetted)):
                assert not self.get_marked_updates(digest) & self.forbidden_updates, (
                    "a banned update was aggregated"
                )

    @invariant()
    def check_each_commit_is_published_once(self):
        assert not self.uncommitted_events
        assert self.published_events == self.reader.events.select()
        assert self.executor.snapshot == StateSnapshot.read(self.directory, self.engine.journal)

    @invariant()
    def check_published_standings(self):
        published_standings = dict.fromkeys(NAMES, Standing.TRUSTED)
        published_standings |= {
            e.client: e.fields["standing"] for e in self.published_events if "standing" in e.fields
        }
        assert published_standings == {
            name: client.standing for name, client in self.reader.get_clients_by_name().items()
        }

    @invariant()
    def check_lag_and_unique_updates(self):
        assert len(self.reader.rounds.select("phase < ?", RoundPhase.VERIFIED)) <= 2
        accepted = self.reader.participations.select("outcome = ?", ParticipationStatus.ACCEPTED)
        assert len({(row.client, row.trained_on) for row in accepted}) == len(accepted)
        assert not any(row.is_late and (row.included or row.cleared) for row in accepted)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("examples", [6, pytest.param(100, marks=pytest.mark.soak)])
@pytest.mark.parametrize(
    ("defence", "events"),
    [
        ({}, {"client.banned", "update.retracted"}),
        ({"lag": 0}, {"client.banned", "update.retracted"}),
        ({"policy": "blacklist", "retract": False}, {"client.disconnected"}),
        ({"policy": "majority", "retract": False, "lag": 0}, {"client.banned"}),
    ],
)
def test_any_order_of_events(defence, events, examples):
    SEEN_EVENTS.clear()
    stages = [Stage.generate]  # shrinking a failure would take far longer than reading it
    run_state_machine_as_test(
        partial(EventOrderMachine, defence),
        settings=settings(max_examples=examples, stateful_step_count=50, phases=stages),
    )
    assert events <= SEEN_EVENTS  # otherwise the generated orders exercised too little
