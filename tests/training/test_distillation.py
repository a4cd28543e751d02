import dataclasses

import numpy as np
import pytest
from helpers import TINY

import rsnet
from rsnet.data import synthetic


def test_a_student_follows_its_teacher_and_not_wrong_labels(trained, vessels, tmp_path):
    rsnet.export(trained, tmp_path / "teacher0.rsnet")
    photos, labels = map(np.stack, zip(*(synthetic.draw_vessels(seed, 96) for seed in range(50, 56)), strict=True))
    teaching = {"train.teacher": str(tmp_path / "teacher{fold}.rsnet"), "train.teacher_share": 1.0, "train.steps": 150}
    settings = TINY | teaching | {"data.val_fraction": 0, "loss.skeleton_recall": 0}
    student = rsnet.train("vessels/fast", (photos, np.roll(labels, 1, axis=0)), tmp_path / "run", settings)
    photo, truth = synthetic.draw_vessels(99, 96)
    assert rsnet.score(student.predict(photo), truth)["dice"] > 0.7
    # What the teacher has learnt is no fair test of the student.
    assert set(rsnet.load_model(trained).seen["train"]) <= set(student.seen["inherited"])
    assert str(tmp_path).encode() not in rsnet.export(student, tmp_path / "student.rsnet").read_bytes()


def test_a_teacher_must_read_pixels_as_its_student_does(trained, vessels, tmp_path):
    teacher = rsnet.load_model(trained)
    inputs = dataclasses.replace(teacher.spec.preprocessing, contrast="fixed")
    teacher = dataclasses.replace(teacher, spec=dataclasses.replace(teacher.spec, preprocessing=inputs))
    path = rsnet.export(teacher, tmp_path / "teacher.rsnet")
    with pytest.raises(rsnet.RsnetError, match="contrast fixed, not local"):
        rsnet.train("vessels/fast", vessels, tmp_path / "run", TINY | {"train.teacher": str(path)})
