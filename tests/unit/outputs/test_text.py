import pytest

from lymph_dicom.outputs.text import ReviewAction, get_review_action
from lymph_dicom.utils.text import format_person_name


@pytest.mark.parametrize(
    ("algorithm_verdict", "verified_verdict", "expected"),
    [
        ("large", "large", ReviewAction.CONFIRMED),
        ("indeterminate", "indeterminate", ReviewAction.CONFIRMED),
        ("small", "large", ReviewAction.OVERRULED),
        ("small", "reactive", ReviewAction.OVERRULED),
        ("withheld", "large", ReviewAction.CLASSIFIED),
        ("indeterminate", "unsuitable", ReviewAction.CLASSIFIED),
    ],
)
def test_review_action_depends_on_both_verdicts(algorithm_verdict, verified_verdict, expected):
    assert get_review_action(algorithm_verdict, verified_verdict) is expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Test^Rex", "Rex Test"),
        ("Test^First^Middle^Dr^PhD", "Dr First Middle Test, PhD"),
        ("Test^^^^", "Test"),
        ("^Rex", "Rex"),
        ("First Test", "First Test"),
        ("Yamada^Tarou=山田^太郎=", "Tarou Yamada / 山田 太郎"),
        ("", ""),
    ],
)
def test_person_name_is_in_reading_order(name, expected):
    assert format_person_name(name) == expected
