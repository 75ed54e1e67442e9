import numpy as np
import pytest

from advattack.data.identity_pairs import MAX_IMPOSTORS, Gallery, read_pairs
from advattack.errors import AdvattackError

SOURCES = ["Ann/Ann_0001.jpg", "Ann/Ann_0002.jpg", "Bo/Bo_0001.jpg", "Bo/x.jpg", "Cy/x.jpg"]


def read_text(tmp_path, text):
    (tmp_path / "pairs.txt").write_bytes(text.encode())
    pairs = read_pairs(tmp_path / "pairs.txt", SOURCES)
    return {probe: (entry.references.tolist(), entry.is_genuine.tolist()) for probe, entry in pairs.items()}


@pytest.mark.parametrize(
    "text",
    [
        "10\t300\nAnn\t1\t2\nAnn\t1\tBo\t1\n",
        "name,imagenum1,imagenum2,\nAnn,1,2,\nAnn,1,Bo,1\n",
        "a,b,same\nAnn/Ann_0001.jpg,Ann/Ann_0002.jpg,1\nAnn/Ann_0001.jpg,Bo/Bo_0001.jpg,0\n",
        '\ufeffPairs;;\r\n\r\n"Ann\\Ann_0001.jpg"; ann_0002; TRUE\r\n;;\r\nAnn_0001.JPG;Bo_0001;FALSE\r\n',
        "1 /data/Ann/Ann_0001.jpg /data/Ann/Ann_0002.jpg\n-1 /data/Ann/Ann_0001.jpg /data/Bo/Bo_0001.jpg",
        "same,reference,probe,note\n1,Ann_0002.jpg,Ann_0001.jpg,ok\n0,Bo_0001.jpg,Ann_0001.jpg,\n",
        ",a,b,same\n0,Ann_0001.jpg,Ann_0002.jpg,1\n1,Ann_0001.jpg,Bo_0001.jpg,0\n",
    ],
)
def test_file_formats_give_the_same_pairs(tmp_path, text):
    assert read_text(tmp_path, text) == {0: ([1, 2], [True, False])}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Ann_0001.jpg,Ann_0002.jpg,maybe\nAnn_0001.jpg,Bo_0001.jpg,0", "Line 1 .* is not a pair"),
        ("Ann_0001.jpg,x.jpg,0", "could be Bo/x.jpg, Cy/x.jpg"),
        ("Ann_0001.jpg,Di_0001.jpg,0", "not in the dataset: Di_0001.jpg"),
        ("Ann_0001.jpg,Bo/x.jpg,0\nAnn_0001.jpg,Bo/x.jpg,1", "both as one identity and as two"),
        ("a,b,same\n", "has no pairs"),
    ],
)
def test_invalid_file_is_named(tmp_path, text, message):
    with pytest.raises(AdvattackError, match=message):
        read_text(tmp_path, text)


def test_gallery_pairs_are_labelled_correctly_and_bounded():
    identities = np.random.default_rng(0).integers(0, 150, 300)
    gallery = Gallery(identities, len(identities))
    for probe, identity in enumerate(identities):
        pairs = gallery.get_pairs(probe)
        assert probe not in pairs.references
        np.testing.assert_array_equal(pairs.is_genuine, identities[pairs.references] == identity)
        assert pairs.is_genuine.sum() == ((identities == identity).sum() > 1)
        assert MAX_IMPOSTORS - 1 <= (~pairs.is_genuine).sum() <= MAX_IMPOSTORS
