"""The detector on synthetic measurements, including extreme values."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedwarden_common.standing import Standing
from fedwarden_server.detection.base import (
    DetectorContext,
    LayerNovelty,
    LossChange,
    MeasurementKind,
    RoundMeasurements,
    UpdateFeatures,
    UpdateMeasurements,
)
from fedwarden_server.detection.warden.backdoor import score_backdoor
from fedwarden_server.detection.warden.cohort import CohortStatistics
from fedwarden_server.detection.warden.detector import Warden
from fedwarden_server.detection.warden.free_riding import score_missing_gradient
from fedwarden_server.detection.warden.harm import score_harm
from fedwarden_server.detection.warden.input_noise import score_input_noise
from fedwarden_server.detection.warden.label_flip import score_label_flip
from fedwarden_server.detection.warden.label_noise import score_label_noise
from fedwarden_server.detection.warden.response import score_response
from fedwarden_server.detection.warden.reversal import score_reversal
from fedwarden_server.detection.warden.row_correlation import compute_row_correlation
from fedwarden_server.policies.evidence import BANNED_CLEAN_RATIO

SCALES = st.sampled_from([0, 1e-30, 1, 1e15, 1e38])
STANDINGS = st.sampled_from([Standing.TRUSTED, Standing.TRUSTED, Standing.SUSPECT, Standing.BANNED])


def create_measurements(clients, classes=3, examples=30, rows=8):
    """Build a round; `clients` holds each one's (standing, update norm, output scale)."""
    rng = np.random.default_rng(0)

    def sample_noise(scale, *shape):
        return (scale * rng.uniform(-1, 1, shape)).astype(np.float32)

    base_outputs, updates = sample_noise(1, examples, classes), []
    for index, (standing, norm, output_scale) in enumerate(clients):
        unit = float(norm > 0)
        features = UpdateFeatures(
            sample_noise(unit, 50),
            sample_noise(unit, rows, 16),
            float(sample_noise(unit)),
            {"dense": sample_noise(unit, 16) ** 2},
            novelties=(
                LayerNovelty("dense.weight", 0, -1, 0.1, (7, 6), 5, sample_noise(unit, 900)),
            ),
        )
        update = UpdateMeasurements(
            f"c{index}", standing, 10**index, norm, is_late=False, features=features
        )
        update.probe_outputs = sample_noise(output_scale, examples, classes)
        update.base_probe_outputs = base_outputs
        update.batch_norm_variances = sample_noise(output_scale, 4, 4)
        update.loss_change = LossChange(output_scale, output_scale / 9, examples, 0, 1, 2)
        updates.append(update)
    labels = rng.integers(classes, size=examples)
    return RoundMeasurements(
        2,
        updates,
        labels=labels,
        probe_labels=labels,
        recent_steps=np.zeros((2, rows, 16)),
        parameter_count=1000,
    )


def create_warden(classes=3, examples=600):
    return Warden(None, DetectorContext(examples, tuple(map(str, range(classes))) or None))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=150)
@given(
    st.lists(st.tuples(STANDINGS, SCALES, SCALES), min_size=1, max_size=7),
    st.sampled_from([2, 3, 12]),
    st.sampled_from([1, 5, 90]),
    st.sampled_from([0, 1, 8]),
)
def test_extreme_values_give_a_finding_per_client_and_finite_state(clients, classes, size, rows):
    measured = create_measurements(clients, classes, size, rows)
    result = create_warden(classes).score_updates(
        measured, create_warden(classes).score_updates(measured, {}).state
    )
    analysed = not any("too few clients" in alarm for alarm in result.alarms)
    assert len(result.findings) == len(clients) * analysed
    assert all(bool(item.reason) == item.flagged for item in result.findings.values())
    json.dumps(result.state, allow_nan=False)


def test_state_size_is_independent_of_client_count():
    def get_state_size(count):
        measured = create_measurements([(Standing.TRUSTED, 1, 1)] * count)
        return sum(map(np.size, create_warden().score_updates(measured, {}).state.values()))

    assert get_state_size(20) == get_state_size(200) > 0


def test_a_round_too_small_to_analyse_gives_an_alarm_and_no_finding():
    measured = create_measurements([(Standing.SUSPECT, 1, 1), (Standing.BANNED, 1, 1)])
    result = create_warden().score_updates(measured, {})
    assert not result.findings
    assert "too few clients to compare" in result.alarms[0]


@pytest.mark.parametrize(
    ("cosine", "peer_cosine", "previous_norm", "flagged"),
    [(0.3, -0.3, 1, True), (-0.1, -0.3, 1, False), (0.3, 0.3, 1, False), (0.3, -0.3, 20, False)],
    ids=["negated", "little to learn", "non-convex loss", "after a large update"],
)
def test_a_response_with_the_opposite_sign_is_flagged(cosine, peer_cosine, previous_norm, flagged):
    measured = create_measurements([(Standing.TRUSTED, 1, 1)] * 5)
    for update, value in zip(measured.updates, [cosine, *[peer_cosine] * 4], strict=True):
        update.features = replace(update.features, response_cosine=value, cosine_to_trajectory=0)
        update.previous_norm = previous_norm
    scores = score_response(CohortStatistics(measured, tuple("abc"), {})).scores
    assert list(scores > 1) == [flagged, *[False] * 4]


def test_a_noisy_run_flags_only_a_streak_of_positive_responses():
    rng, state, flags, proofs = np.random.default_rng(0), {}, [], []
    for round_number in range(105):
        measured = create_measurements([(Standing.TRUSTED, 1, 1)] * 10)
        cosines = rng.normal(-0.3, 0.3, 10)
        cosines[0] = 0.5 if round_number >= 95 else cosines[0]
        for update, value in zip(measured.updates, cosines, strict=True):
            update.features = replace(
                update.features, response_cosine=value, cosine_to_trajectory=0
            )
        cohort = CohortStatistics(measured, tuple("abc"), state)
        signal = score_response(cohort)
        flags.append(signal.scores > 1)
        proofs.append(signal.proof > 1)
        state = cohort.state
    assert np.sum(flags[:95]) <= 3  # of about 80 cosines over the limit
    assert flags[99][0]
    assert not np.any(proofs[1:100])  # the first round has no rate yet
    assert proofs[-1][0]


def test_one_noisy_client_among_steady_ones_is_never_banned_for_its_response():
    rng, state, proofs = np.random.default_rng(0), {}, []
    measured = create_measurements([(Standing.TRUSTED, 1, 1)] * 10)
    for round_number in range(200):
        # Its noise takes over as the run converges.
        cosines = [rng.normal(min(0, round_number / 150 - 0.5), 0.3), *[-0.5] * 9]
        for update, value in zip(measured.updates, cosines, strict=True):
            update.features = replace(
                update.features, response_cosine=value, cosine_to_trajectory=0
            )
        cohort = CohortStatistics(measured, tuple("abc"), state)
        proofs.append(score_response(cohort).proof[0] > 1)
        state = cohort.state
    assert sum(proofs) <= 1  # the first positive cosine has no rate yet, and one update never bans


@pytest.mark.parametrize(
    ("changes", "cosine", "peer_increase", "flagged"),
    [
        ({}, 0, 0, True),
        ({"standard_error": 0.2}, 0, 0, False),
        ({"offset_effect": 2}, 0, 0, False),
        ({"offset_effect": 2}, -0.6, 0, True),
        ({}, 0, 0.3, False),
    ],
    ids=["harm", "sampling error", "label skew", "reverts the model", "all diverge"],
)
def test_a_loss_increase_is_flagged_unless_explained(changes, cosine, peer_increase, flagged):
    measured = create_measurements([(Standing.TRUSTED, 1, 1)] * 5)
    change = LossChange(0.5, 0.02, 500, offset_effect=0, base_loss=0.4, constant_loss=1)
    for update in measured.updates:
        update.loss_change = change._replace(mean=peer_increase)
        update.features = replace(update.features, cosine_to_trajectory=cosine)
    measured.updates[0].loss_change = change._replace(**changes)
    scores = score_harm(CohortStatistics(measured, tuple("abc"), {})).scores
    assert list(scores > 1) == [flagged, *[False] * 4]


@pytest.mark.parametrize(
    ("changes", "cosine", "peer_slope", "flagged"),
    [
        ({}, -0.6, 1, True),
        ({}, 0, 1, False),
        ({"relative_offset": 3}, -0.6, 1, False),
        ({"best_slope": 0.55}, -0.6, 1, False),
        ({}, -0.6, 0.55, False),
        ({"base_loss": 0.999}, -0.6, 1, False),
    ],
    ids=[
        "attenuates",
        "no reversal",
        "label skew",
        "overconfident base",
        "all attenuate",
        "little information",
    ],
)
def test_attenuated_outputs_are_flagged_unless_explained(changes, cosine, peer_slope, flagged):
    measured = create_measurements([(Standing.TRUSTED, 1, 1)] * 5)
    change = LossChange(0, 0.02, 500, 0, 0.4, 1, slope=0.5)
    for update in measured.updates:
        update.loss_change, update.sample_count = change._replace(slope=peer_slope), 50
        update.features = replace(update.features, cosine_to_trajectory=cosine)
    measured.updates[0].loss_change = change._replace(**changes)
    signal = score_harm(CohortStatistics(measured, tuple("abc"), {}))
    assert list(signal.scores > 1) == [flagged, *[False] * 4]
    assert "slope of 0.50" in signal.format_reason(0)


@pytest.mark.parametrize(("cosine", "is_recovered"), [(0.01, True), (-0.01, False)])
def test_banned_client_recovers_only_with_positive_cosine(cosine, is_recovered):
    measured = create_measurements([(Standing.BANNED, 1, 1), *[(Standing.TRUSTED, 1, 1)] * 3])
    for update, value in zip(measured.updates, [cosine, 0.2, 0.2, 0.2], strict=True):
        update.loss_change = None
        update.features = replace(update.features, cosine_to_trajectory=value)
    signal = score_reversal(CohortStatistics(measured, tuple("abc"), {}))
    assert signal.scores[0] < 1
    assert (signal.proof[0] < BANNED_CLEAN_RATIO) == is_recovered


@pytest.mark.parametrize(
    ("cosine", "norm", "flagged"),
    [(-0.06, 1, True), (-0.035, 1, False), (-0.06, 2, False)],
    ids=["negated", "a little new data", "all new data"],
)
def test_small_negative_cosine_is_flagged_unless_explained_by_new_data(cosine, norm, flagged):
    measured = create_measurements([(Standing.TRUSTED, item, 1) for item in (norm, 1, 1, 1, 1)])
    for update, value in zip(measured.updates, [cosine, 0.09, 0.1, 0.1, 0.11], strict=True):
        update.loss_change = None
        update.features = replace(update.features, cosine_to_trajectory=value)
        update.sample_count = 100
    assert list(score_reversal(CohortStatistics(measured, tuple("abc"), {})).scores > 1) == [
        flagged,
        *[False] * 4,
    ]


@pytest.mark.parametrize(
    ("early_recall_drop", "logit_shift", "flagged"),
    [(0.1, 1, True), (3, 1, False), (0.1, 0, False)],
)
def test_similar_class_confusion_is_flagged_only_if_learned_in_an_iid_cohort(
    early_recall_drop, logit_shift, flagged
):
    norms = (1, 0.4, 0.7, 1.5, 2.2)
    measured = create_measurements([(Standing.TRUSTED, norm, 1) for norm in norms], 10, 500)
    logits = np.random.default_rng(1).normal(size=(500, 10)) + 9 * np.eye(10)[measured.probe_labels]
    logits[measured.probe_labels == 7, 9] += 6
    base_outputs = logits
    for update in measured.updates:
        update.probe_outputs = update.base_probe_outputs = base_outputs
    client_logits = logits.copy()
    client_logits[:, 7] = 0.3 * client_logits[:, 7] - 1
    client_logits[measured.probe_labels == 7, 9] += logit_shift
    measured.updates[0].probe_outputs = client_logits
    cohort = CohortStatistics(
        measured, tuple("0123456789"), {"early losses": [early_recall_drop] * 14}
    )
    assert list(score_label_flip(cohort).scores > 1) == [flagged, *[False] * 4]


def create_backdoor_round(attacker_count=1, **changes):
    """Eight clients, of which the first `attacker_count` have `changes` in their novelty."""
    measured = create_measurements([(Standing.TRUSTED, 1, 0.01)] * 8, rows=32)
    gradient = np.outer(np.arange(32) - 15.5, np.arange(16) - 7.5)
    for index, update in enumerate(measured.updates):
        novelty = update.features.novelties[0]._replace(**changes if index < attacker_count else {})
        submatrix = gradient + 30 * update.features.submatrix
        update.features = replace(update.features, novelties=(novelty,), submatrix=submatrix)
        update.loss_change = update.loss_change._replace(mean=0)
        update.sample_count = 100
    return measured


@pytest.mark.parametrize(
    ("offset_share", "is_flagged", "is_proven"),
    [(0.1, True, True), (0.99, False, False), (None, True, False)],
    ids=["some examples", "all examples", "no bias"],
)
def test_a_novel_direction_is_a_backdoor_only_in_some_examples(offset_share, is_flagged, is_proven):
    measured = create_backdoor_round(gain=4, dominance=0, offset_share=offset_share)
    signal = score_backdoor(CohortStatistics(measured, tuple("abc"), {}))
    assert list(signal.scores > 1) == [is_flagged, *[False] * 7]
    assert (signal.proof[0] > 1) == is_proven
    assert ("or rare inputs" in signal.format_reason(0)) == (not is_proven)


@pytest.mark.parametrize(("sample_count", "expected_round"), [(100, 4), (20, 10)])
def test_a_small_noisy_client_has_longer_to_show_a_gradient(sample_count, expected_round):
    rng, state, flags = np.random.default_rng(0), {}, []
    for round_number in range(1, 12):
        measured = replace(create_backdoor_round(), round=round_number)
        update = measured.updates[0]
        update.features = replace(update.features, submatrix=rng.normal(size=(32, 16)))
        update.sample_count, update.previous_norm = sample_count, 1 if round_number > 1 else None
        cohort = CohortStatistics(measured, tuple("abc"), state)
        flags.append(score_missing_gradient(cohort).scores[0] > 1)
        state = cohort.state
    assert flags.index(True) + 1 == expected_round


@pytest.mark.parametrize("attacker_count", [1, 2])
def test_a_weak_direction_is_flagged_if_two_clients_share_it(attacker_count):
    sketch = np.random.default_rng(1).normal(size=900)
    measured = create_backdoor_round(attacker_count, gain=2, sketch=sketch)
    scores = score_backdoor(CohortStatistics(measured, tuple("abc"), {})).scores
    assert list(scores > 1) == [attacker_count == 2] * 2 + [False] * 6


def test_a_client_with_very_novel_inputs_is_never_banned_for_its_loss():
    state = {}
    for gain in (9, 0):
        measured = create_backdoor_round(gain=gain)
        for update in measured.updates:
            update.features = replace(update.features, cosine_to_trajectory=0)
        measured.updates[0].loss_change = LossChange(5, 0.02, 500, 0, 0.4, 1)
        result = create_warden().score_updates(measured, state)
        state, finding = result.state, result.findings["c0"]
        assert finding.flagged
        assert finding.proof < 1
    assert create_warden().score_updates(measured, {}).findings["c0"].proof > 1


def test_the_exemption_for_novel_inputs_ends_after_three_ordinary_updates():
    state, findings = {}, []
    for gain, increase in [(9, 0), (0, 0), (0, 0), (0, 0), (0, 5)]:
        measured = create_backdoor_round(gain=gain)
        for update in measured.updates:
            update.features = replace(update.features, cosine_to_trajectory=0)
            update.probe_outputs = update.batch_norm_variances = None
        measured.updates[0].loss_change = LossChange(increase, 0.02, 500, 0, 0.4, 1)
        result = create_warden().score_updates(measured, state)
        state = result.state
        findings.append(result.findings["c0"])
    assert [finding.flagged for finding in findings] == [True, False, False, False, True]
    assert findings[-1].proof > 1


@pytest.mark.parametrize(
    ("sample_count", "increase", "mean_shift"), [(16, 0, 0), (100, 0.5, 0), (100, 0, 1)]
)
def test_few_examples_or_other_inputs_prove_no_backdoor(sample_count, increase, mean_shift):
    measured = create_backdoor_round(gain=9)
    measured.updates[0].features = replace(
        measured.updates[0].features, input_mean_shift=mean_shift
    )
    for update in measured.updates:
        update.sample_count = sample_count
        update.loss_change = LossChange(increase, 0.02, 500, 9, 0.4, 1)
    signal = score_backdoor(CohortStatistics(measured, tuple("abc"), {}))
    assert signal.scores[0] > 1 > signal.proof[0]


def test_imitating_an_ordinary_update_does_not_frame_it():
    measured = create_backdoor_round(4, sketch=np.random.default_rng(1).normal(size=900))
    assert score_backdoor(CohortStatistics(measured, tuple("abc"), {})).scores.max() < 1


@pytest.mark.parametrize(
    ("attacker_count", "input_count", "is_flagged", "is_proven"),
    [(2, 3, True, True), (1, 3, True, False), (2, 2, False, False)],
    ids=["two sites", "one site", "two columns"],
)
def test_a_table_proves_a_backdoor_only_in_several_columns_and_sites(
    attacker_count, input_count, is_flagged, is_proven
):
    sketch = np.random.default_rng(1).normal(size=900)
    changes = {"gain": 9, "sketch": sketch, "input_count": input_count}
    measured = replace(create_backdoor_round(attacker_count, **changes), is_tabular=True)
    signal = score_backdoor(CohortStatistics(measured, tuple("abc"), {}))
    assert (signal.scores[0] > 1, signal.proof[0] > 1) == (is_flagged, is_proven)


def test_a_backdoor_flag_lasts_until_the_statistic_is_well_below_the_threshold():
    state, flags = {}, []
    for gain in (2.5, 4, 2.5, 1, 2.5):
        cohort = CohortStatistics(
            create_backdoor_round(gain=gain, sketch=np.zeros(900)), tuple("abc"), state
        )
        flags.append(score_backdoor(cohort).scores[0] > 1)
        state = cohort.state
    assert flags == [False, True, True, False, False]


@pytest.mark.parametrize(
    ("input_names", "expected_text"),
    [((), "in dense.weight "), (tuple("abcdefghijklmnop"), "in columns 'h', 'g' ")],
)
def test_backdoor_reason_names_the_columns(input_names, expected_text):
    detector = Warden(None, DetectorContext(600, tuple("abc"), input_names))
    findings = detector.score_updates(create_backdoor_round(gain=9), {}).findings
    assert expected_text in findings["c0"].reason


def test_updates_that_were_run_for_being_unusual_are_not_peers():
    measured = create_measurements([(Standing.TRUSTED, 1, 0.01)] * 20)
    for index, update in enumerate(measured.updates):
        update.is_sampled = index < 2
        update.loss_change = LossChange(0.5 * (index >= 2), 0.02, 500, 0, 0.4, 1)
        if 2 <= index < 8:
            update.loss_change = update.probe_outputs = update.batch_norm_variances = None
    findings = create_warden().score_updates(measured, {}).findings
    flags = [findings[update.client].details["signals"]["harm"] > 1 for update in measured.updates]
    assert flags == [False] * 8 + [True] * 12
    assert "from 0.4 to 0.9" in findings["c8"].reason


def test_updates_are_scored_without_any_trusted_client():
    measured = create_measurements([(Standing.SUSPECT, norm, 1) for norm in (1, 1, 1, 0)])
    assert "unchanged" in create_warden().score_updates(measured, {}).findings["c3"].reason


@pytest.mark.parametrize(
    ("change", "noisy"),
    [(lambda v: v + 0.02, True), (lambda v: 2 * v, False), (lambda v: v / (1 + 0.02 / v), False)],
    ids=["noise", "contrast", "blur"],
)
def test_input_noise_is_flagged_with_zero_ban_score(change, noisy):
    measured = create_measurements([(Standing.TRUSTED, 1, 1)] * 5)
    variances = np.geomspace(0.01, 0.5, 32)
    for update in measured.updates:
        update.batch_norm_variances = np.stack(
            [variances, variances, variances + 0.01, 1.44 * variances]
        )
    measured.updates[0].batch_norm_variances[0] = change(variances)
    signal = score_input_noise(CohortStatistics(measured, ("a", "b", "c"), {}))
    assert list(signal.scores > 1) == [noisy, *[False] * 4]
    assert not signal.proof.any()


@pytest.mark.parametrize(
    ("classes", "examples", "expected_text"),
    [(3, 0, "without validation"), (0, 600, "one class"), (2, 600, "two"), (100, 600, "under")],
)
def test_limitations_depend_on_the_context(classes, examples, expected_text):
    detector = create_warden(classes, examples)
    assert [expected_text in limitation for limitation in detector.limitations] == [True]
    assert (MeasurementKind.PROBE_OUTPUTS in detector.required_measurements) == bool(
        classes and examples
    )


@given(st.integers(0, 2**32 - 1))
def test_row_correlation_distinguishes_gradients_from_noise_of_any_scale(seed):
    rng = np.random.default_rng(seed)
    noise = compute_row_correlation(rng.normal(size=(64, 128)) * rng.lognormal(0, 3, (64, 128)))
    gradient = compute_row_correlation(rng.normal(size=(64, 20)) @ rng.normal(size=(20, 128)))
    assert noise.excess < noise.noise_limit < gradient.excess / 4


def test_label_noise_signal_flags_no_client_at_chance_accuracy():
    measured = create_measurements([(Standing.TRUSTED, 1, 0.01)] * 5, classes=10, examples=300)
    for label, update in enumerate(measured.updates[1:]):
        update.probe_outputs[:, label] += 9  # only the first client has every class
    for update in measured.updates:
        update.sample_count = 100
    cohort = CohortStatistics(measured, tuple("0123456789"), {})
    assert score_label_noise(cohort).scores.max() < 1
