"""A program written against a release keeps working."""

from tests.support import ROOT
from tests.support.surface import by_name, surface


def test_every_released_name_argument_and_flag_is_still_there():
    released = by_name((ROOT / "tests/fixtures/released.txt").read_text().splitlines())
    now = by_name(surface())
    assert len(released) > 200 and released.keys() - now.keys() == set()
    for name, arguments in released.items():
        optional = {argument for argument in now[name] if argument.endswith("=")}
        gone = {a for a in arguments if a not in now[name] and f"{a}=" not in optional}
        newly_required = set(now[name]) - optional - set(arguments)
        assert (name, gone, newly_required) == (name, set(), set())
