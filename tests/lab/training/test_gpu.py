from types import SimpleNamespace

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from fedwarden_common.settings import TrainingSettings
from fedwarden_lab.bench.tasks import workloads
from fedwarden_lab.simulation.participant_factory import CPU, ParticipantFactory
from fedwarden_lab.simulation.recording import replay_recording
from fedwarden_lab.simulation.simulator import simulate
from fedwarden_lab.training.graph_trainer import GraphTrainer
from fedwarden_lab.training.trainer import Trainer
from fedwarden_lab.training.weights import Weights
from fedwarden_server.analysis.job_runner import JobRunner

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
GPU = torch.device("cuda")


@pytest.mark.parametrize(("optimizer", "rate"), [("sgd", 0.02), ("adam", 0.001)])
def test_graph_training_matches_eager_training_and_keeps_no_state(
    tabular_scenario, optimizer, rate
):
    factory = ParticipantFactory(tabular_scenario)
    settings = TrainingSettings(optimizer=optimizer, learning_rate=rate)
    start = Weights.read(factory.create_model()).to(GPU)
    shard = factory.create_participant("c01", GPU).shard
    eager = Trainer(factory.create_model(), factory.task, GPU).fit(start, shard, settings, seed=1)
    trainer = GraphTrainer(factory.create_model(), factory.task, GPU, bfloat16=False)
    for _ in range(2):
        torch.cuda.synchronize()
        with trainer.use_stream():
            replayed = trainer.fit(start, shard, settings, seed=1)
        torch.cuda.synchronize()
        relative_error = (replayed.vector - eager.vector).norm() / (
            eager.vector - start.vector
        ).norm()
        assert relative_error < 0.01


def test_gpu_run_matches_cpu_run(image_scenario):
    scenario = image_scenario.replace(
        rounds=6, examples=500, detector="warden", attack="sign-flip", attackers=1
    )
    on_gpu, on_cpu = simulate(scenario, device=GPU), simulate(scenario)
    assert [ban.client for ban in on_gpu.bans] == list(scenario.attacker_names)
    assert on_gpu.accuracy == pytest.approx(on_cpu.accuracy, abs=0.03)


def trace_replay(recording_directory, scenario, device):
    """Replays on `device`. Returns the decisions, scores and fits, and where each job ran."""
    trace = SimpleNamespace(forward_passes=set(), fits=[], scores={})

    def trace_jobs(method):
        def run_job(runner, job):
            def record_device(_module, _inputs, output):
                if isinstance(output, torch.Tensor):
                    trace.forward_passes.add((job.kind, output.device.type))

            with register_module_forward_hook(record_device):
                result = method(runner, job)
            if job.kind == "fit":
                trace.fits.append(result)
            elif job.kind == "analysis":
                for client, finding in result.detections["warden"].findings.items():
                    trace.scores[job.round, client] = finding.score
            return result

        return run_job

    with pytest.MonkeyPatch.context() as patch:
        for name in ("run", "fit_step"):
            patch.setattr(JobRunner, name, trace_jobs(getattr(JobRunner, name)))
        result = replay_recording(recording_directory, scenario, device=device)
    trace.decisions = {
        "flagged": result.flagged,
        "bans": [(ban.client, ban.round) for ban in result.bans],
        "unbans": [(unban.client, unban.round) for unban in result.unbans],
    }
    return trace


@pytest.mark.parametrize("workload", ["binary", "batchnorm", "language", "segmentation"])
def test_gpu_runs_the_fit_and_the_analysis_with_the_decisions_of_the_cpu(
    create_task_scenario, image_scenario, tmp_path, workload
):
    if workload == "batchnorm":
        scenario = image_scenario.replace(model="small-cnn-bn", examples=200)
    elif workload == "language":
        scenario = image_scenario.replace(
            data=f"{workloads.__file__}:load_text",
            model=f"{workloads.__file__}:CharacterTransformer",
            examples=200,
            training={"optimizer": "adam", "learning_rate": 0.01},
        )
    else:  # a held-out part of this data would be too small for the fit
        scenario = create_task_scenario(workload, validation_size=120)
        scenario = scenario.replace(validation=scenario.data)
    scenario = scenario.replace(
        clients=6, rounds=6, detector="warden", attack="sign-flip:4", attackers=1
    )
    simulate(scenario, record=tmp_path)
    on_cpu, on_gpu = (trace_replay(tmp_path, scenario, device) for device in (CPU, GPU))

    assert {("fit", GPU.type), ("analysis", GPU.type)} <= on_gpu.forward_passes
    assert on_cpu.decisions["bans"]
    assert on_gpu.decisions == on_cpu.decisions
    assert on_gpu.scores == pytest.approx(on_cpu.scores, rel=0.05, abs=0.05)
    for actual, expected in zip(on_gpu.fits, on_cpu.fits, strict=True):
        assert actual.failure is expected.failure is None
        assert actual.weights == pytest.approx(expected.weights, abs=0.02)
