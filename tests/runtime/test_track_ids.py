"""A track id stays assigned to one person through occlusion, crossing and reappearance."""

import cv2
import numpy as np
import pytest

from pupilmark import Landmarker
from support.scenes import add_sensor_noise, draw_room, paste_head

FACE_SIDE = 100
LEFT, MIDDLE, RIGHT = 150 + 200j, 290 + 200j, 520 + 200j
OCCLUDER = "occluder"


def track_people(frames, max_faces, fps=30):
    """Return {person: id} per frame. Each frame maps people or `OCCLUDER` to positions, from back to front."""
    landmarker, rng, results = Landmarker(backend="cpu", max_faces=max_faces), np.random.default_rng(0), []
    for index, positions in enumerate(frames):
        frame = draw_room(400, 660).copy()
        for person, center in positions.items():
            if person == OCCLUDER:
                cv2.ellipse(frame, (round(center.real), round(center.imag)), (65, 85), 0, 0, 360, 170, -1)
            else:
                paste_head(frame, person, center, FACE_SIDE)
        people = {person: center for person, center in positions.items() if person != OCCLUDER}
        ids = {}
        for face in landmarker.track(add_sensor_noise(frame, rng), index / fps):
            center = complex(*face.points.mean(axis=0))
            # Where heads coincide, the one in front is the visible one.
            distances = {person: max(abs(people[person] - center), 0.25 * FACE_SIDE) for person in reversed(people)}
            ids[min(distances, key=distances.get)] = face.id
        results.append(ids)
    return results


def assert_ids_are_not_shared(results):
    pairs = {pair for ids in results for pair in ids.items()}
    assert len({face_id for _, face_id in pairs}) == len(pairs)


@pytest.mark.parametrize("occluded_frame_count", [6, 45])
@pytest.mark.parametrize(("neighbor", "position"), [(1, MIDDLE), (1, RIGHT), (2, MIDDLE)])
def test_neighbor_does_not_take_the_slot_of_an_occluded_face(neighbor, position, occluded_frame_count):
    def get_positions(index):
        return {0: LEFT, neighbor: position + 12j * np.sin(index / 4)}

    frames = [{0: LEFT}, *map(get_positions, range(12))]
    frames += [get_positions(12 + index) | {OCCLUDER: LEFT} for index in range(occluded_frame_count)]
    frames += [get_positions(12 + occluded_frame_count + index) for index in range(3)]
    results = track_people(frames, max_faces=1)
    assert results[13 : 13 + occluded_frame_count] == [{}] * occluded_frame_count
    assert results[-1] == {0: 0}


def test_neighbor_gets_a_new_id_after_the_lost_track_expires():
    results = track_people([{0: LEFT}] + [{0: LEFT, 1: RIGHT}] * 4 + [{1: RIGHT}] * 24, max_faces=1, fps=10)
    assert results[-1] == {1: 1}


def test_reappearing_face_has_priority_over_a_new_face():
    frames = [{0: LEFT}] * 3 + [{}] * 3 + [{1: RIGHT}] * 3 + [{0: LEFT, 1: RIGHT}] * 3
    assert track_people(frames, max_faces=1)[2::3] == [{0: 0}, {}, {1: 1}, {0: 0}]


@pytest.mark.parametrize("empty_frame_count", [0, 5])
def test_different_person_at_the_same_position_gets_a_new_id(empty_frame_count):
    results = track_people([{0: MIDDLE}] * 3 + [{}] * empty_frame_count + [{1: MIDDLE}] * 10, max_faces=1)
    assert results[-1] == {1: 1}
    assert_ids_are_not_shared(results)


def test_id_persists_across_a_position_jump():
    assert track_people([{0: LEFT}] * 3 + [{0: MIDDLE}] * 2, max_faces=1)[-1] == {0: 0}


@pytest.mark.parametrize("max_faces", [1, 2])
@pytest.mark.parametrize("speed", [5, 14])
@pytest.mark.parametrize(("subject", "is_in_front"), [(0, False), (1, False), (0, True)])
def test_ids_persist_when_two_people_cross(subject, is_in_front, speed, max_faces):
    other, frames = 1 - subject, [{subject: 330 + 200j}]
    for x in [*range(170, 490, speed), *[490] * 3]:
        positions = [(subject, 330 + 200j), (other, x + 210j)]
        frames.append(dict(reversed(positions) if is_in_front else positions))
    results = track_people(frames, max_faces)
    assert_ids_are_not_shared(results)
    assert results[-1] == ({subject: 0} if max_faces == 1 else {subject: 0, other: 1})


def test_ids_persist_when_one_person_occludes_two():
    static_positions = {0: 250 + 190j, 2: 420 + 190j}
    results = track_people([static_positions | {1: x + 205j} for x in [*range(100, 560, 10), *[560] * 3]], max_faces=3)
    assert_ids_are_not_shared(results)
    assert len(results[0]) == 3
    assert results[-1] == results[0]


def test_ids_are_restored_at_swapped_positions():
    frames = [{0: LEFT, 1: MIDDLE, 2: RIGHT}] * 3 + [{}] * 10 + [{1: LEFT, 0: MIDDLE, 2: RIGHT}] * 3
    results = track_people(frames, max_faces=3)
    assert len(results[0]) == 3
    assert results[-1] == results[0]


@pytest.mark.parametrize("gain", [0.3, 1.6])
def test_id_persists_across_a_brightness_change(gain):
    image, landmarker = draw_room(400, 660).copy(), Landmarker(backend="cpu")
    paste_head(image, 0, MIDDLE, FACE_SIDE)
    frames = [image, image, cv2.convertScaleAbs(image, alpha=gain), image]
    ids = [[face.id for face in landmarker.track(frame, index / 30)] for index, frame in enumerate(frames)]
    assert ids == [[0]] * 4
