"""Rounds with fitted weights, on a linear regression whose optimum is known."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from fedwarden_client import connect
from fedwarden_common.data.contract import DataContract
from fedwarden_common.standing import Standing
from fedwarden_common.tasks import ClassificationTask
from fedwarden_server.analysis.job_runner import JobRunner
from fedwarden_server.analysis.jobs import AnalysisJob, AnalysisResult
from fedwarden_server.analysis.output_bias import find_output_bias, fit_output_bias
from fedwarden_server.detection.finding import DetectionResult, Finding
from fedwarden_server.queries.client_history import get_client_history
from fedwarden_server.settings.server_optimizer import ServerOptimizerSettings
from support.harness import TIMEOUT_SECONDS
from support.linear_models import build_model, build_model_without_gradient
from support.scripted_clients import run_in_background

OPTIMUM, INTERCEPT = np.array([[1, -2, 3, 0.5]], np.float32), 5.0


def move_weights(fraction):
    return lambda base: base | {"weight": base["weight"] + fraction * (OPTIMUM - base["weight"])}


HONEST = {name: move_weights(0.02) for name in "abc"}


def get_run_options(build=build_model, example_count=200, **defence):
    x = torch.randn(example_count, 4, generator=torch.Generator().manual_seed(0))
    return {
        "model": build(),
        "contract": DataContract(outputs=1),
        "validation": (x, x @ torch.tensor(OPTIMUM[0]) + INTERCEPT),
        "run": {"model": f"{build.__code__.co_filename}:{build.__name__}", "rounds": 4},
        "defence": {"detector": "warden"} | defence,
    }


@pytest.fixture
def make_run(make_fixture):
    def create_run(build=build_model, example_count=200, **defence):
        fixture = make_fixture(**get_run_options(build, example_count, **defence))

        def run_jobs(flags=None, names=()):
            def run_job(job):
                if not isinstance(job, AnalysisJob):
                    return JobRunner(fixture.engine.directory).run(job)
                scores = {name: 9 if name in (flags or ()) else 0.7 for name in names}
                findings = {
                    n: Finding(flagged=x > 1, score=x, threshold=1) for n, x in scores.items()
                }
                detections = {"warden": DetectionResult(findings=findings)}
                return AnalysisResult(round=job.round, detections=detections)

            fixture.engine.run_pending_jobs(run_job)

        fixture.run_jobs = run_jobs
        fixture.engine.fit_step = JobRunner(fixture.engine.directory).fit_step
        return fixture

    return create_run


def test_a_server_optimizer_takes_the_fitted_weights_but_sets_the_step_itself(make_run):
    run = make_run()
    directory, optimizer = run.engine.directory, ServerOptimizerSettings(name="fedavgm")
    directory.settings = directory.settings.model_copy(update={"server_optimizer": optimizer})
    run.restart()
    run.engine.fit_step = JobRunner(directory).fit_step
    expected = velocity = np.zeros_like(OPTIMUM)
    for _ in range(3):
        number = run.run_round(HONEST | {"m": move_weights(-0.04)})
        weights, round_ = get_weights(run, number), run.engine.journal.get_round(number)
        assert weights["m"] == 0 and sum(weights.values()) == pytest.approx(1)
        velocity = 0.9 * velocity + 0.02 * (OPTIMUM - expected)
        expected = expected + velocity
        np.testing.assert_allclose(run.read_model(round_.vetted)["weight"], expected, rtol=1e-4)
        assert round_.vetted == round_.checkpoint


def get_weights(run, number):
    rows = run.engine.journal.participations.get_by_round(number)
    return {row.client: row.fitted_weight for row in rows}


def test_undetected_attackers_get_no_weight_and_the_run_converges_faster(make_run):
    attacked, plain = make_run(), make_run(fit=False)
    for _ in range(4):
        attacked.run_round(HONEST | {"m": move_weights(-0.04), "n": move_weights(-0.04)})
        plain.run_round(HONEST)
    assert (get_weights(attacked, 4)["m"], get_weights(attacked, 4)["n"]) == (0, 0)
    fitted, oracle = (
        run.read_model(run.engine.journal.get_round(4).vetted) for run in (attacked, plain)
    )
    assert np.abs(fitted["weight"]).sum() > 3 * np.abs(oracle["weight"]).sum()

    engine = attacked.engine
    history = get_client_history(
        engine.directory, engine.journal, engine.journal.get_client("m"), 4, 1
    )
    assert (history.rounds[0].weight, history.rounds[0].sample_weight) == (0, 0.2)


def test_a_vouched_client_keeps_its_sample_weight(make_run):
    run, updates = make_run(), HONEST | {"m": move_weights(-0.04)}
    assert get_weights(run, run.run_round(updates))["m"] == 0
    clients = run.engine.journal.clients
    clients.put(run.engine.journal.get_client("m").replace(override=Standing.TRUSTED))
    assert get_weights(run, run.run_round(updates))["m"] >= 0.25


def test_only_the_verified_model_has_the_output_bias_and_is_scored_on_other_examples(make_run):
    run = make_run()
    round_ = run.engine.journal.get_round(run.run_round(HONEST))
    verified = run.read_model(round_.vetted)
    assert run.read_model(round_.model)["bias"] == run.read_model(round_.checkpoint)["bias"] == 0
    assert verified["bias"] == pytest.approx(INTERCEPT, abs=1)
    stored = load_file(run.engine.directory.validation_file)
    errors = stored["x"].numpy() @ verified["weight"][0] + verified["bias"] - stored["y"].numpy()
    assert round_.loss == pytest.approx(np.square(errors[100:]).mean(), rel=1e-5)


def test_a_retraction_replays_the_stored_weights_and_momentum(make_run):
    run = make_run()
    for flags in ([], [], ["m"], ["m"]):
        run.run_round(HONEST | {"m": move_weights(0.03)}, flags)
    (retraction,) = run.get_events("update.retracted")
    assert retraction.fields["rounds"] == [1, 2]
    assert get_weights(run, 1)["m"] > 0 < run.engine.journal.get_round(2).momentum

    expected = step = np.zeros_like(OPTIMUM)
    for round_ in run.engine.journal.rounds.get_range(1):
        delta = 0.02 * (OPTIMUM - run.read_model(round_.base)["weight"])
        honest_weight = sum(get_weights(run, round_.number)[name] for name in HONEST)
        step = honest_weight * delta + round_.momentum * step
        expected = expected + step
        np.testing.assert_allclose(run.read_model(round_.checkpoint)["weight"], expected, rtol=1e-4)


def test_a_new_worker_in_every_round_gives_the_same_models(make_run):
    steady, restarted = make_run(), make_run()
    restarted.engine.fit_step = lambda job: JobRunner(restarted.engine.directory).fit_step(job)
    for run in (steady, restarted):
        for flags in ([], ["c"], []):
            run.run_round(HONEST, flags)
    assert steady.engine.journal.get_round(3).vetted == restarted.engine.journal.get_round(3).vetted


def test_a_killed_coordinator_fits_the_same_steps_and_sites_score_the_verified_bias(
    make_run, new_run
):
    undisturbed, live = make_run(), new_run(**get_run_options()).serve()
    for _ in range(4):
        undisturbed.run_round({"a": move_weights(0.02), "b": move_weights(0.02)})

    def run_client(root):
        model = build_model()
        with connect(root) as federation:
            for round_ in federation.rounds(model, lambda m: (1, {"bias": m.bias.item()})):
                moved = move_weights(0.02)({"weight": model.weight.numpy(force=True)})
                model.weight.data.copy_(torch.from_numpy(moved["weight"]))
                round_.submit(10)
                if (root.name, round_.number) == ("a", 3):
                    live.process.kill()
                    live.process.wait()
                    live.serve()

    for future in [run_in_background(run_client, live.enrol_client(name)) for name in "ab"]:
        future.result(TIMEOUT_SECONDS)
    live.finish()
    expected = [round_.vetted for round_ in undisturbed.engine.journal.rounds.get_all()]
    with live.open_journal() as journal:
        assert [round_.vetted for round_ in journal.rounds.get_all()] == expected
        reports = journal.site_evaluations.get_all()
    assert {1, 4} <= {report.round for report in reports}
    for report in reports:
        assert report.metrics["bias"] == undisturbed.read_model(expected[report.round])["bias"][0]


def test_a_model_without_a_gradient_gets_fedavg_and_a_warning(make_run):
    run = make_run(build_model_without_gradient)
    verified = run.engine.journal.get_round(run.run_round(HONEST)).vetted
    np.testing.assert_allclose(run.read_model(verified)["weight"], 0.02 * OPTIMUM, rtol=1e-5)
    (warning,) = run.get_events("round.unfitted")
    assert "defence.fit = false" in warning.message


@pytest.mark.parametrize("options", [{"example_count": 99}, {"rule": "median"}, {"fit": False}])
def test_no_example_is_reserved_unless_the_run_fits(make_run, options):
    run = make_run(**options)
    run.run_round(HONEST)
    assert run.engine.directory.manifest.fit_examples == 0
    assert set(get_weights(run, 1).values()) == {None}


def test_a_bias_that_does_not_shift_the_outputs_is_not_the_output_bias():
    x = torch.randn(2, 4, generator=torch.Generator().manual_seed(0))
    for last_layer, expected in ((nn.Identity(), "0.bias"), (nn.LogSoftmax(1), None)):
        model = nn.Sequential(nn.Linear(4, 3), last_layer)
        assert find_output_bias(dict(model.named_parameters()), lambda m=model: m(x)) == expected


def test_the_output_bias_leaves_out_classes_that_validation_lacks():
    task = ClassificationTask(DataContract(classes=tuple("abcd")))
    targets = torch.tensor([0] * 300 + [1] * 100 + [2])
    offsets, _ = fit_output_bias(task, torch.zeros(len(targets), 4), targets, None)
    assert offsets[0] == pytest.approx(-offsets[1]) and offsets[0] > 0.5
    assert offsets[2:].tolist() == [0, 0]
