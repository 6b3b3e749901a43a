"""The measures of one light reflex, and the reasons for which they are null."""

import numpy as np
import pytest

from pupilmark_analysis.stimuli import Stimulus
from pupilmark_analysis.trials import MEASURE_COLUMNS
from pupilmark_bench.studies.light_reflex import analyze_traces, score_steady_traces, score_traces
from pupilmark_bench.synthetic.rendered_reflex import FPS, SyntheticReflex
from support.traces import DIAMETERS, REFLEX, TIMES, analyze, close_eye, create_eye, create_face, write_frames


def measure(diameters, times=TIMES, stimulus_s=REFLEX.stimulus_s, duration_s=None):
    (trial,) = analyze_traces([(times, diameters)], Stimulus(stimulus_s, duration_s)).reflexes
    return trial


def test_every_measure_matches_the_continuous_curve():
    fine_times = np.arange(12_000) / 1000
    curve, trial = REFLEX.compute_diameter_mm(fine_times), measure(DIAMETERS, duration_s=0.2)
    trough = curve.argmin()
    half_s, three_quarters_s = ((curve[trough:] > level).argmax() / 1000 for level in (5, 5.5))
    time_to_minimum_s, pipr_mm = trough / 1000 - 1.5, 6 - curve[7700]
    expected = {
        **{"baseline_mm": 6, "latency_s": 0.25, "minimum_mm": 4, "time_to_minimum_s": time_to_minimum_s},
        **{"amplitude_mm": 2, "amplitude_percent": 100 / 3, "peak_speed_mm_s": -1000 * np.diff(curve).min()},
        **{"mean_speed_mm_s": 2 / (time_to_minimum_s - 0.25), "dilation_speed_mm_s": 1 / half_s},
        **{"recovery_75_s": three_quarters_s, "pipr_mm": pipr_mm, "pipr_percent": 100 * pipr_mm / 6},
    }
    assert {name: getattr(trial, name) for name in expected} == pytest.approx(expected, rel=0.05)
    assert (trial.valid, trial.note) == (True, "")


@pytest.mark.parametrize("fps", [15, 30, 120])
def test_reflex_is_measured_despite_noise_and_timestamp_jitter(fps):
    rng = np.random.default_rng(0)
    for _ in range(5):
        expected = SyntheticReflex(rng.uniform(4, 7), rng.uniform(1, 2), latency_s=rng.uniform(0.18, 0.35))
        times = (np.arange(8 * fps) + rng.uniform(0, 0.4, 8 * fps)) / fps
        actual = measure(expected.compute_diameter_mm(times) + rng.normal(0, 0.02, len(times)), times)
        curve = expected.compute_diameter_mm(np.arange(8000) / 1000)  # one sample per ms
        recovery_s = (curve[curve.argmin() :] > expected.baseline_mm - expected.amplitude_mm / 4).argmax() / 1000
        assert actual.baseline_mm == pytest.approx(expected.baseline_mm, rel=0.03)
        assert actual.amplitude_mm == pytest.approx(expected.amplitude_mm, rel=0.03)
        assert actual.latency_s == pytest.approx(expected.latency_s, abs=1 / FPS)
        assert actual.recovery_75_s == pytest.approx(recovery_s, rel=0.1)


@pytest.mark.parametrize("drift_mm_s", [-0.15, 0, 0.15])
def test_gradual_onset_is_timed_despite_drift(drift_mm_s):
    fall = 1 - np.exp(-(((TIMES - 1.75).clip(min=0) / 0.35) ** 2))
    assert measure(6 - 1.5 * fall + drift_mm_s * TIMES).latency_s == pytest.approx(0.25, abs=0.01)


@pytest.mark.slow
def test_latency_of_noisy_traces_is_within_15_ms_and_at_worst_40():
    _, (_, _, missing_count, _, median_ms, worst_ms, _, peak_speed_percent), _ = score_traces(0, False, 15).rows
    assert (missing_count, median_ms < 15, worst_ms < 40, peak_speed_percent < 5) == (0, True, True, True)


def test_steady_pupil_with_a_blink_has_no_reflex():
    assert score_steady_traces(0, 40).rows == [[40, 0]]


@pytest.mark.parametrize("drift_mm_s", [-0.2, 0])
def test_noise_and_drift_are_no_reflex(drift_mm_s):
    trial = measure(np.random.default_rng(0).normal(5 + drift_mm_s * TIMES, 0.08))
    assert (trial.reason, trial.amplitude_mm, trial.latency_s) == ("no_response", None, None)


@pytest.mark.parametrize(
    ("blink_s", "column", "expected_reason"),
    [
        ((0, 1.6), "baseline_mm", "too few sizes before the stimulus (closed)"),
        ((1.6, 1.95), "latency_s", "a gap hides the onset"),
        ((2.3, 2.8), "amplitude_mm", "the smallest size is not seen"),
        ((4.8, 5.3), "recovery_75_s", "a gap hides the recovery"),
        ((7.2, 7.8), "pipr_mm", "no size 6 s after the light"),
    ],
)
def test_measure_during_a_blink_is_null_with_its_reason(blink_s, column, expected_reason):
    trial = measure(close_eye(DIAMETERS, *blink_s))
    assert trial.null_reasons[column] == expected_reason
    assert expected_reason in trial.note
    assert {name for name in MEASURE_COLUMNS if getattr(trial, name) is None} == set(trial.null_reasons)


@pytest.mark.parametrize(
    ("stimulus_s", "expected_reason"),
    [
        (0.5, "implausible_latency"),
        (1.72, "implausible_latency"),
        (1.9, "implausible_latency"),
        (2.3, "unstable_baseline"),
        (4, "no_response"),
        (50, "outside_recording"),
    ],
)
def test_stimulus_at_the_wrong_time_is_invalid(stimulus_s, expected_reason):
    trial = measure(DIAMETERS, stimulus_s=stimulus_s)
    assert (trial.valid, trial.reason) == (False, expected_reason)
    assert (trial.latency_s, trial.amplitude_mm, trial.peak_speed_mm_s) == (None, None, None)


LONG_TIMES = np.arange(25 * FPS) / FPS


def compute_long_response(times):
    """A 10 s light at 1.5 s, under which the pupil keeps constricting."""
    lit_s = (times - 1.75).clip(0, 10)
    return 6.5 - (2 * (1 - np.exp(-lit_s / 0.5)) + 0.08 * lit_s) * np.exp(-(times - 11.75).clip(min=0) / 3)


@pytest.mark.parametrize("duration_s", [10, None])
def test_minimum_of_a_long_light_is_found(duration_s):
    trial = measure(compute_long_response(LONG_TIMES), LONG_TIMES, duration_s=duration_s)
    assert (trial.amplitude_mm, trial.time_to_minimum_s) == pytest.approx((2.8, 10.25), rel=0.03)


@pytest.mark.parametrize(
    ("duration_s", "expected_mm"), [(10, 6.5 - compute_long_response(np.array(17.5))), (None, None)]
)
def test_post_illumination_response_follows_the_offset(duration_s, expected_mm):
    trial = measure(compute_long_response(LONG_TIMES), LONG_TIMES, duration_s=duration_s)
    assert trial.pipr_mm == pytest.approx(expected_mm, abs=0.01)


@pytest.mark.parametrize("fps", [5, 30])
def test_reflex_is_measured_when_every_timestamp_repeats(fps):
    times = np.repeat(np.arange(8 * fps) / fps, 3)
    assert measure(REFLEX.compute_diameter_mm(times), times).amplitude_mm == pytest.approx(2, rel=0.05)


def test_relative_measures_come_from_pixels_without_millimeters(tmp_path):
    frames = [{"eye": create_eye(size) | {"pupil_diameter_mm": None}} for size in DIAMETERS.tolist()]
    (trial,) = analyze(write_frames(tmp_path / "a.jsonl", frames), stimuli=[1.5]).report.reflexes
    assert (trial.baseline_px, trial.amplitude_percent, trial.latency_s) == pytest.approx((60, 33.3, 0.25), rel=0.03)
    assert (trial.amplitude_mm, trial.null_reasons["amplitude_mm"]) == (None, "no sizes in millimeters")


def test_difference_between_the_eyes_is_right_minus_left(tmp_path):
    left = SyntheticReflex(5, 1, latency_s=0.3).compute_diameter_mm(TIMES)
    frames = [{"faces": [create_face(0, *sizes)]} for sizes in zip(DIAMETERS.tolist(), left.tolist(), strict=True)]
    for trial in analyze(write_frames(tmp_path / "a.jsonl", frames), stimuli=[1.5]).report.reflexes:
        actual = trial.baseline_difference_mm, trial.latency_difference_s, trial.amplitude_difference_percent
        assert actual == pytest.approx((1, -0.05, 13.3), rel=0.1)


def test_arbitrary_gaps_and_frame_rates_give_a_value_or_a_reason_for_each_measure():
    rng = np.random.default_rng(0)
    for _ in range(40):
        times = np.cumsum(rng.choice([0, 1, 1, 1, 1, 2], rng.integers(1, 250))) / rng.choice([2, 10, 30, 60])
        sizes = REFLEX.compute_diameter_mm(times) + rng.normal(0, rng.choice([0, 0.02, 0.3]), len(times))
        sizes = close_eye(sizes, start_s := rng.uniform(0, 4), start_s + rng.exponential(0.5), times)
        trial = measure(sizes, times, rng.choice([1.5, rng.uniform(0, 4)]).item(), rng.choice([None, 0, 1, 10]))
        for name in MEASURE_COLUMNS:
            assert name in trial.null_reasons or np.isfinite(getattr(trial, name))
