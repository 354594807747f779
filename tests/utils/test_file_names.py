"""File names derived from labels."""

from massmap.utils.files import make_unique_names


def test_names_are_short_and_unique_even_if_case_is_ignored():
    labels = ["ks_a_b", "ks_a_b", "KS_A_B", "+", "_2b", "質量" * 60 + "a", "質量" * 60 + "b"]
    names = make_unique_names(labels)
    assert names[0] == "ks_a_b"
    assert len({name.lower() for name in names}) == len(labels)
    assert max(len(name.encode()) for name in names) < 200
