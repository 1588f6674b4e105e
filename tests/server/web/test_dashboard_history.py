"""The page over long runs and rollbacks, checked against `explain` and the stored models."""

import random
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from selenium.webdriver import ActionChains, Keys

from fedwarden_common.errors import FedwardenError
from fedwarden_common.privacy import PrivacySpend
from fedwarden_server.admin.actions import Action, apply_action
from fedwarden_server.analysis.jobs import AnalysisResult
from fedwarden_server.cli.formatting import format_client_history
from fedwarden_server.detection.finding import DetectionResult, Finding
from fedwarden_server.queries.dispatch import Query, execute_query
from fedwarden_server.queries.results import ClientHistory
from fedwarden_server.storage.rows import SiteEvaluationRow
from support.dashboard import (
    assert_no_page_errors,
    find_element,
    get_text,
    read_panel,
    read_tooltips,
    refresh_page,
    serve_dashboard,
    wait_for_text,
)
from support.harness import wait_until

COVERING_SEED = 3  # its random actions reach every status that a rollback or a ban can cause
LONG_NAMES = [f"st-marys-university-hospital-radiology-{site}" for site in ("east", "west")]


def explain_client(engine, name):
    query = Query(topic="explain", client=name, last=1000)
    history = ClientHistory.model_validate(execute_query(engine.directory, engine.journal, query))
    return [re.sub(r"\x1b\[\d+m", "", line) for line in format_client_history(history, Path())]


@pytest.fixture
def long_run(new_run, write_history):
    run = new_run(run={"rounds": 200}, defence={"detector": "median"})
    write_history(run, ["mallory", *LONG_NAMES], 70)
    return run


def test_a_ban_and_its_retraction_outlast_the_visible_rounds(browser, long_run):
    with long_run.open_journal() as journal:
        (ban,) = journal.events.get_by_name("client.banned")
        journal.events.put(ban.replace(time=1_800_000_000))
    with serve_dashboard(browser, long_run.directory):
        assert "rounds 11\N{EN DASH}70" in get_text(browser, "#round-pager")
        _, reason, since, retracted, *_ = read_panel(browser, "mallory")
        assert (reason, retracted) == ("Why: odd size", "Retracted: round 3")
        assert re.fullmatch(r"Since: round 3, 1[45] Jan 2027, \d\d:\d\d:00 \S+", since)
        assert_no_page_errors(browser)


def test_the_keyboard_selects_any_client_and_round(browser, long_run):
    with serve_dashboard(browser, long_run.directory):
        find_element(browser, "[data-client=mallory] button").send_keys(Keys.LEFT, Keys.LEFT)
        wait_for_text(browser, "#finding", "Round 68: flagged")
        ActionChains(browser).send_keys(Keys.HOME, Keys.RIGHT, Keys.RIGHT).perform()
        wait_for_text(browser, "#finding", "Round 3: flaggedodd sizeUpdate: retracted")
        ActionChains(browser).send_keys(Keys.DOWN, Keys.END, Keys.LEFT).perform()
        wait_for_text(browser, "#finding", "Round 69: clean")
        assert get_text(browser, "#standing h2") == f"{LONG_NAMES[0]}trusted"
        assert_no_page_errors(browser)


def test_on_a_phone_no_text_is_cut_and_a_tap_reveals_the_panel(browser, long_run, resize_viewport):
    def is_panel_on_screen():
        script = "return getElement('finding').getBoundingClientRect().top < innerHeight"
        return browser.execute_script(script) and find_element(browser, "#standing").is_displayed()

    resize_viewport(375, 700)
    with serve_dashboard(browser, long_run.directory):
        assert not is_panel_on_screen()
        find_element(browser, f"[data-client={LONG_NAMES[1]}] canvas").click()
        wait_for_text(browser, "#standing h2", LONG_NAMES[1])
        wait_until(is_panel_on_screen)
        assert re.match(r"Round 6[01]: clean", get_text(browser, "#finding"))
        assert_no_page_errors(browser)


def test_the_page_shows_privacy_spends_site_results_and_fitted_weights(browser, long_run):
    east, west = LONG_NAMES
    with long_run.open_journal() as journal:
        for name, epsilon in ((east, 1.5), (west, 7.9)):
            spend = PrivacySpend(epsilon=epsilon, max_epsilon=8, delta=1e-5, exhausted=epsilon > 7)
            journal.notes.get_privacy_note(name).set(spend.model_dump())
        evaluation = SiteEvaluationRow(round=70, client=east, samples=9, metrics={"auroc": 0.75})
        journal.site_evaluations.put(evaluation)
        journal.participations.put(journal.participations.find(70, east).replace(fitted_weight=0.4))
    with serve_dashboard(browser, long_run.directory):
        assert get_text(browser, "#privacy td").split("\n") == [
            *(f"{west} (exhausted: skips rounds)", "7.9", "8", "0.00001"),
            *(east, "1.5", "8", "0.00001"),
        ]
        assert read_panel(browser, east)[1:] == [
            "On its own data: auroc 0.75 in round 70",
            "Privacy spend: epsilon 1.5 of 8",
        ]
        assert "Weight: 0.4 (0.25 by sample count)" in get_text(browser, "#finding")
        assert "weight 0.4" in read_tooltips(browser)[east, 70]


def test_a_rollback_undoes_updates_on_an_open_page_and_keeps_its_label(browser, long_run):
    with serve_dashboard(browser, long_run.directory), long_run.open_journal() as journal:
        assert "update: used" in read_tooltips(browser)[LONG_NAMES[0], 21]
        for number in range(66, 71):  # their labels compete with that of the rollback
            for name in LONG_NAMES:
                journal.record_event("warning", "client.unbanned", "", round=number, client=name)
        long_run.apply_action("rollback", round=20)
        browser.execute_script("""
            const { fillText } = CanvasRenderingContext2D.prototype;
            window.chartLabels = [];
            CanvasRenderingContext2D.prototype.fillText = function (text, ...position) {
                chartLabels.push(text);
                fillText.call(this, text, ...position);
            };
        """)
        refresh_page(browser)
        tooltips = read_tooltips(browser)
        assert [tooltips[LONG_NAMES[0], number][1] for number in (20, 21, 70)] == [
            "update: used",
            *["update: undone by a rollback"] * 2,
        ]
        wait_until(lambda: "rollback to 20" in browser.execute_script("return chartLabels"))
        assert "round 71 restored the model of round 20" in get_text(browser, "#rollbacks")
        assert_no_page_errors(browser)


def test_unanalysed_updates_are_never_clean_and_the_alarm_is_a_banner(browser, make_fixture):
    fixture = make_fixture(defence={"detector": "median"}, median={"interval": 1})
    fixture.run_round({"a": 1, "b": 1, "c": 1})
    for _ in range(2):
        fixture.run_round({"a": 1, "b": 1})
    with serve_dashboard(browser, fixture.engine.directory):
        assert "Too few clients to compare" in get_text(browser, "#alerts")
        assert "2 not analysed" in get_text(browser, "#tiles")
        tooltips = read_tooltips(browser)
        assert tooltips["a", 1][0].startswith("clean")
        assert tooltips["a", 3][:2] == ["not analysed", "update: used"]
        assert get_text(browser, "#finding h3") == "Round 3: not analysed"
        assert explain_client(fixture.engine, "a")[-1].endswith("not analysed")
        assert "2 of 2 updates used, 2 not analysed" in fixture.get_events("round.done")[-1].message

        fixture.run_round({"a": 1, "b": 1, "c": 1})
        refresh_page(browser)
        assert get_text(browser, "#alerts") == ""


class RandomRun:
    """Each update marks the weight of its round and sender, so a model shows what it holds."""

    NAMES, MAX_ROUND_COUNT = "abcd", 60

    def __init__(self, make_fixture, seed):
        model = torch.nn.Linear(len(self.NAMES), self.MAX_ROUND_COUNT + 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        self.fixture = make_fixture(
            model=model, run={"keep_updates": 5, "keep_models": 60}, defence={"detector": "warden"}
        )
        self.engine, self.generator = self.fixture.engine, random.Random(seed)
        self.attacker = None
        self.fixture.run_jobs = lambda *_: None  # `take_step` decides when analysis runs

    def take_step(self):
        engine, generator = self.engine, self.generator
        latest = engine.journal.get_latest_round().number
        if latest and generator.random() < 0.35:
            verb = generator.choice(["ban", "unban", "vouch", "release", "rollback", "rollback"])
            client = None if verb == "rollback" else generator.choice(self.NAMES)
            target = max(0, latest - generator.randint(0, 4))
            with suppress(FedwardenError):  # the target has no verified model yet
                action = Action(verb=verb, client=client, round=target)
                apply_action(engine.directory, engine.journal, action, "operator")
            return
        engine.run_pending_jobs(self.analyse_round)
        if "trusted" not in self.fixture.standings.values() and latest:
            return
        self.fixture.run_round({name: self.create_update(latest + 1, name) for name in self.NAMES})
        if generator.random() < 0.7:
            engine.run_pending_jobs(self.analyse_round)

    def create_update(self, round_number, name):
        def mark_weight(base):
            weight = base["weight"].copy()
            weight[round_number, self.NAMES.index(name)] += 1
            return {"weight": weight}

        return mark_weight

    def analyse_round(self, job):
        if job.round % 4 == 2:
            self.attacker = self.generator.choice(self.NAMES)
        # The others come close, so that a ban retracts their earlier updates.
        scores = {u.client: 9 if u.client == self.attacker else 0.7 for u in job.updates}
        findings = {n: Finding(flagged=x > 1, score=x, threshold=1) for n, x in scores.items()}
        detection = DetectionResult(findings={} if self.generator.random() < 0.1 else findings)
        return AnalysisResult(round=job.round, detections={"warden": detection})

    def get_updates_in_model(self):
        digest = self.engine.journal.get_latest_verified_round().vetted
        marks = np.argwhere(self.fixture.read_model(digest)["weight"] > 1e-4)
        return {(self.NAMES[index], int(number)) for number, index in marks}


def parse_rounds(lines, label):
    """Returns the rounds on the line that starts with `label`, with ranges such as 3-5 expanded."""
    text = "".join(line for line in lines if line.startswith(label))
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {n for first, last in ranges for n in range(int(first), int(last or first) + 1)}


def compare_views(browser, run):
    """Asserts that the page, `explain` and the newest model agree, and returns the statuses."""
    refresh_page(browser)
    tooltips, statuses = read_tooltips(browser), {}
    for name, standing in run.fixture.standings.items():
        panel, lines = read_panel(browser, name), explain_client(run.engine, name)
        assert (panel[0], lines[1].split()) == (f"{name}{standing}", ["Standing", standing])
        for line in lines:
            number, *fields = re.split(r"\s{2,}", line)
            if number.isdecimal() and len(fields) >= 8:
                status, outcome = fields[1], fields[7]
                statuses[name, int(number)] = status
                tooltip = tooltips.pop((name, int(number)))
                if outcome != "-":
                    assert tooltip.pop(0).startswith(outcome)
                assert tooltip[0].startswith(f"update: {status.replace('pending', 'received')}")
        for label in ("Retracted", "Reinstated"):
            expected = {n for (c, n), s in statuses.items() if (c, s) == (name, label.lower())}
            assert parse_rounds(panel, label) == parse_rounds(lines, label) == expected
        assert parse_rounds([line.partition(",")[0] for line in panel], "Since") == parse_rounds(
            [line.partition(",")[0] for line in lines], "Since"
        )
    assert all(lines == ["update: not selected"] for lines in tooltips.values())
    used = {update for update, status in statuses.items() if status in ("used", "reinstated")}
    assert used == run.get_updates_in_model()
    return statuses.values()


@pytest.mark.parametrize(
    "seed", [COVERING_SEED, *(pytest.param(n, marks=pytest.mark.soak) for n in range(4, 9))]
)
def test_the_page_explain_and_the_models_agree_after_random_actions(browser, make_fixture, seed):
    run, status_counts = RandomRun(make_fixture, seed), Counter()
    with serve_dashboard(browser, run.engine.directory):
        for _ in range(24):
            run.take_step()
            status_counts.update(compare_views(browser, run))
        assert_no_page_errors(browser)
    if seed == COVERING_SEED:
        assert {"undone", "retracted", "reinstated", "discarded", "pending"} <= set(status_counts)
