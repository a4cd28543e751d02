import pytest
from etils import epath

from rsnet.errors import RsnetError
from rsnet.runtime import outputs

MINE, OTHER = outputs.Origin("table", ("/patients/smith", "1")), outputs.Origin("table", ("/b", "2"))


@pytest.fixture
def path(tmp_path):
    written = epath.Path(tmp_path) / "a[1].csv"
    outputs.write(written, b"first", MINE, {"rows": 1})
    return written


def test_only_the_same_source_in_the_same_role_replaces_or_removes(path):
    for origin in (OTHER, MINE._replace(role="picture")):
        outputs.remove(path, origin)
        with pytest.raises(RsnetError, match="made from another source"):
            outputs.write(path, b"second", origin)
    outputs.write(path, b"second", MINE._replace(source=("/moved", "1")))
    assert path.read_bytes() == b"second" and outputs.role_of(path) == "table"
    outputs.remove(path, MINE)
    assert not path.exists() and outputs.record_of(path) is None


def test_an_edited_file_is_the_users_and_keeps_its_details(path):
    path.write_bytes(b"edited")
    outputs.remove(path, MINE)
    assert outputs.role_of(path) is None and not outputs.may_write(path, MINE) and path.read_bytes() == b"edited"
    assert outputs.record_of(path).details == {"rows": 1}


@pytest.mark.parametrize("damage", [b"", b"[]", b'{"format": "rsnet.output", "version": 1, "role": "table"}'])
def test_records_hold_no_paths_and_a_damaged_one_keeps_the_file(path, damage):
    record = path.parent / outputs.RECORDS / path.name
    assert b"smith" not in record.read_bytes()
    record.write_bytes(damage)
    with pytest.raises(RsnetError, match="is kept"):
        outputs.check([(path, MINE)])
