"""Any box of any tensor reads as torch has it, and no damage gets past as anything but an error."""

import contextlib
import io
import json
import pickle
import struct
import warnings
import zlib

import numpy
import pytest
import torch
import torch.distributed.checkpoint as torch_dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load as load_safetensors
from safetensors.torch import save_file

import shardwise as sw
from shardwise._files import boxes, checks, manifest, pickles, safetensors, sources, stored, trees
from shardwise._files.chunked import Chunked, Files
from shardwise._files.folder import Folder
from shardwise._files.stored import InMemoryTensor, Stored
from tests.harness.runs import assert_equal

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.float8_e4m3fn, torch.uint16]
shapes = st.lists(st.integers(0, 7), max_size=4).map(tuple)


@st.composite
def box_in(draw, shape):
    starts = [draw(st.integers(0, size)) for size in shape]
    return tuple((a, draw(st.integers(0, size - a))) for a, size in zip(starts, shape, strict=True))


def numbered(shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()).view(shape) * 7 % 13).to(dtype)


@contextlib.contextmanager
def opened(path):
    folder, file = sources.split_path(path)
    with contextlib.closing(Folder(folder)) as folder:
        yield sources.open_any(folder, file)


@given(shapes, st.sampled_from(DTYPES), st.sampled_from(["safetensors", "zip", "old"]), st.data())
def test_any_box_reads_as_torch_has_it(tmp_path_factory, shape, dtype, kind, data):
    path, tensor = tmp_path_factory.getbasetemp() / "weights", numbered(shape, dtype)
    if kind == "safetensors":
        save_file({"a": torch.ones(3), "x": tensor}, path)
    else:
        tensor = tensor.permute(data.draw(st.permutations(range(len(shape)))))
        tensor = boxes.view(tensor, boxes.full(tensor.shape), data.draw(box_in(tensor.shape)))
        torch.save(
            {"a": torch.ones(3), "x": tensor}, path, _use_new_zipfile_serialization=kind == "zip"
        )
    box = data.draw(box_in(tensor.shape))
    with opened(path) as source, pytest.MonkeyPatch.context() as patch:
        patch.setattr(boxes, "PIECE_BYTES", data.draw(st.sampled_from([8, 100, 10**6])))
        patch.setattr(stored, "_GAP_WORTH_A_SEEK", data.draw(st.sampled_from([1, 10**6])))
        found = source.weights()["x"]
        assert found.dtype == dtype
        assert_equal(found.get(box).float(), boxes.view(tensor, found.box, box).float())


@given(st.lists(st.tuples(shapes, st.sampled_from(DTYPES)), max_size=4))
def test_the_library_reads_what_we_write(kinds):
    tensors = {f"é{i}": numbered(*kind) for i, kind in enumerate(kinds)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(boxes, "PIECE_BYTES", 24)
        safetensors.write(
            (file := io.BytesIO()).write, {k: InMemoryTensor(v) for k, v in tensors.items()}
        )
    found = load_safetensors(file.getvalue())
    assert_equal(*({k: (v.dtype, v.float()) for k, v in each.items()} for each in (found, tensors)))


@given(shapes, st.data())
def test_chunks_must_cover_each_element_once(shape, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(boxes, "PIECE_BYTES", data.draw(st.integers(1, 50)))
        chunks = list(boxes.pieces(boxes.full(shape), 1))
    if chunks and data.draw(st.booleans()):
        chunks[data.draw(st.integers(0, len(chunks) - 1))] = data.draw(box_in(shape))
    covered = torch.zeros(shape)
    for chunk in chunks:
        boxes.view(covered, boxes.full(shape), chunk).add_(1)
    rows = [[0, 0, 0, 0, *(start for start, _ in each), *boxes.shape_of(each)] for each in chunks]
    with contextlib.nullcontext() if (covered == 1).all() else pytest.raises(ValueError):
        Chunked(Files(Folder("."), []), "x", shape, torch.int8, numpy.array(rows, dtype="int64"))


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(st.integers() | st.text(), inner)
    ),
    max_leaves=12,
)


@given(values, st.sampled_from([2, 4, 5]))
def test_plain_values_come_back_exactly(value, protocol):
    tree = json.dumps(trees.encode(value, ("value",), None), allow_nan=False)
    assert repr(trees.decode(json.loads(tree), None)) == repr(value)
    assert repr(pickles.load(io.BytesIO(pickle.dumps(value, protocol)), {})) == repr(value)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """For each kind of file that has structure: its path, and the path that is opened."""
    root, model = tmp_path_factory.mktemp("samples"), torch.nn.Linear(2, 3)
    weights = model.state_dict()
    save_file(weights, root / "w.safetensors")
    index = {"weight_map": dict.fromkeys(weights, "w.safetensors")}
    (root / "w.index.json").write_text(json.dumps(index))
    torch.save(weights, root / "zip.pt")
    torch.save(weights, root / "old.pt", _use_new_zipfile_serialization=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch_dcp.save({"model": weights, "step": 3}, checkpoint_id=root / "theirs")
    sw.save(root / "ours", model)
    found = {
        name: (root / name,) * 2 for name in ("w.safetensors", "w.index.json", "zip.pt", "old.pt")
    }
    for name, pattern in (
        *(("theirs", each) for each in (".metadata", "*.distcp")),
        *(("ours", each) for each in (".metadata", "*.json", "*.distcp")),
    ):
        found[f"{name}/{pattern}"] = (next((root / name).glob(pattern)), root / name)
    return found, weights


edits = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 3) | st.just(10**6), st.binary(max_size=3)),
    min_size=1,
    max_size=3,
)


def restamp(folder):
    """So that the damage reaches the parser behind the checksum."""
    metadata, text = folder / ".metadata", next(folder.glob("*.json")).read_bytes()
    with contextlib.closing(Folder(folder)) as opened:
        stamp = manifest.read_stamp(opened)._replace(manifest_checksum=zlib.crc32(text))
    metadata.write_bytes(stamp.encode() + metadata.read_bytes()[manifest.STAMP_BYTES :])


@settings(max_examples=600)
@given(st.data(), edits, st.booleans())
def test_damage_is_an_error_that_names_a_file(samples, data, edits, in_place):
    files, weights = samples
    kind = data.draw(st.sampled_from(list(files)))
    path, entry = files[kind]
    damaged = bytearray(good := path.read_bytes())
    for where, removed, added in edits:
        at = int(where * len(damaged))
        damaged[at : at + (len(added) if in_place else removed)] = added
    try:
        path.write_bytes(damaged)
        if kind == "ours/*.json":
            restamp(entry)
        with opened(entry) as source:
            tensors = {k: v for k, v in source.weights().items() if isinstance(v, Stored)}
            found = {name: each.get() for name, each in tensors.items() if each.nbytes < 10**6}
        if kind in ("ours/.metadata", "ours/*.distcp"):
            assert_equal(found, weights)
    except (checks.BadFileError, checks.MismatchError) as error:
        assert str(path.parent) in str(error)
    finally:
        path.write_bytes(good)
        if kind == "ours/*.json":
            restamp(entry)


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x02}r\xff\xff\xff\x7f.",  # A place in the memo that would take 32 GiB.
        b"\x80\x04\x8e" + struct.pack("<Q", 2**50) + b".",
        b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.",  # A key whose hash overflows the stack.
        b"\x80\x02cbuiltins\neval\nX\x01\x00\x00\x001\x85R.",
        b"\x80\x02(ibuiltins\nprint\n.",
        b"\x80\x02cbuiltins\ngetattr\n]X\x04\x00\x00\x00copy\x86R)R.",
    ],
    ids=["memo", "length", "nesting", "eval", "instance", "getattr"],
)
def test_hostile_pickles(tmp_path, data):
    for name in (".metadata", "weights.pt"):
        (tmp_path / name).write_bytes(data)
        with pytest.raises(checks.BadFileError, match=name), opened(tmp_path / name):
            pass


def test_torchs_checkpoint_from_a_python_that_pickles_enums_by_name(tmp_path, monkeypatch):
    def by_name(member, protocol):
        return getattr, (type(member), member.name)

    monkeypatch.setattr(torch_dcp.metadata._MEM_FORMAT_ENCODING, "__reduce_ex__", by_name)
    saved, loaded = torch.nn.Linear(2, 3), torch.nn.Linear(2, 3)
    with pytest.warns(UserWarning, match="single process"):
        torch_dcp.save({"model": saved.state_dict()}, checkpoint_id=tmp_path)
    assert b"getattr" in (tmp_path / ".metadata").read_bytes()
    sw.load(tmp_path, loaded)
    assert_equal(loaded.state_dict(), saved.state_dict())


def test_limits(tmp_path, monkeypatch):
    save_file({name: torch.ones(1) for name in "abc"}, tmp_path / "model.safetensors")
    monkeypatch.setattr(checks, "MAX_TENSORS", 2)
    with pytest.raises(OSError, match="lists 3 tensors, and the limit is 2"), opened(tmp_path):
        pass
    nested = {"a": torch.ones(1), "b": []}
    nested["b"].append(nested["b"])
    torch.save(nested, tmp_path / "nested.pt")
    with (
        pytest.raises(OSError, match="nested more than 64"),
        opened(tmp_path / "nested.pt") as found,
    ):
        found.weights()
