from pathlib import Path

from tests.promises.surface import surface


def test_the_public_surface_is_the_promised_one():
    promised, now = Path(__file__).with_name("surface.txt").read_text().splitlines(), surface()
    assert not {*promised} - {*now}, "users' programs rely on these"
    assert not {*now} - {*promised}, "if these are meant to be public, add them to surface.txt"
